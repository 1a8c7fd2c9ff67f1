/* Rank 1 comes to a barrier only when the file of the first argument has the text of the second. */
#include "common.h"

#include <unistd.h>

static bool has(const char *path, const char *wanted) {
    char text[4096] = "";
    FILE *file = fopen(path, "r");
    EXPECT(file && fread(text, 1, sizeof text - 1, file) < sizeof text && fclose(file) == 0);
    return strstr(text, wanted);
}

int main(int argc, char **argv) {
    EXPECT(argc == 3 && freopen(argv[1], "a", stderr) && setvbuf(stderr, NULL, _IONBF, 0) == 0);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    bool has_layer = dlsym(RTLD_DEFAULT, "commsvc_mpi_counts");
    if (has_layer) MPI_Barrier(WORLD);
    while (rank == 1 && !has(argv[1], argv[2])) usleep(50000);
    if (!has_layer) MPI_Abort(WORLD, 7);
    MPI_Barrier(WORLD);
    return end();
}
