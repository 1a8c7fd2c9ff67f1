/* With -DLIBRARY, a library that imports names which no release of NCCL has. Without, a program that opens libraries. */
#include "../../compat/nccl/abi.h"

#ifdef LIBRARY
nc_result ncclNotYetInvented(nc_comm comm), ncclNorThis(void), pncclGetVersion(int *version), LIBRARY(void);

nc_result use(int *version) { return pncclGetVersion(version) || !version ? ncclNorThis() + LIBRARY() : ncclNotYetInvented(NULL); }
#else
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char *argv[]) {
    for (int i = 1, version; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW);
        nc_result (*use)(int *) = library ? dlsym(library, "use") : NULL;
        if (use) printf("result %d: ", use(&version));
        puts(use ? ncclGetLastError(NULL) : dlerror());
    }
    return 0;
}
#endif
