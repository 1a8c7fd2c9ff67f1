/* The least program that uses the layer. */
#include "common.h"

int main(int argc, char **argv) {
    int one = 1;
    begin(argc, argv);
    MPI_Allreduce(MPI_IN_PLACE, &one, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT(one == size);
    return end();
}
