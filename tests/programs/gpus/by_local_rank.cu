// Takes the GPU that LOCAL_RANK names. The tests link it with a static runtime.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>

int main() {
    int count = 0, device = atoi(getenv("LOCAL_RANK"));
    cudaGetDeviceCount(&count);
    cudaError_t result = cudaSetDevice(device);
    printf("rank %s takes device %d of %d: result %d\n", getenv("RANK"), device, count, result);
    return result != cudaSuccess;
}
