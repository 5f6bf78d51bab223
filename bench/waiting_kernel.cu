// Runs the waiting kernel on a stream of its own, and stops it by a copy on another.
#include "waiting_kernel.h"

#include "cuda_check.cuh"

namespace {

constexpr int kThreads = 512;
constexpr int kSmemBytes = 48 << 10;
constexpr int kPollNanoseconds = 10'000;

cudaStream_t kernel_stream, copy_stream;
int *host_flags;  // [block]: whether it is running; and then one that ends the wait
int *device_flag; // the same as that last one
int *polled_flag;

__global__ void wait_for_flag(volatile int *is_running, const volatile int *flag) {
    if (threadIdx.x == 0) {
        is_running[blockIdx.x] = 1;
        while (!*flag) __nanosleep(kPollNanoseconds);
    }
    __syncthreads();
}

} // namespace

void start_waiting_kernel(int blocks, bool polls_host) {
    check(cudaStreamCreateWithFlags(&kernel_stream, cudaStreamNonBlocking));
    check(cudaStreamCreateWithFlags(&copy_stream, cudaStreamNonBlocking));
    check(cudaMallocHost(&host_flags, (blocks + 1) * sizeof(int)));
    check(cudaMalloc(&device_flag, sizeof(int)));
    for (int n = 0; n <= blocks; n++) host_flags[n] = 0;
    check(cudaMemsetAsync(device_flag, 0, sizeof(int), kernel_stream));
    polled_flag = polls_host ? host_flags + blocks : device_flag;

    volatile int *is_running = host_flags;
    wait_for_flag<<<blocks, kThreads, kSmemBytes, kernel_stream>>>(is_running, polled_flag);
    check(cudaGetLastError());
    for (int block = 0; block < blocks; block++) {
        while (!is_running[block]) {
        }
    }
}

void stop_waiting_kernel() {
    const int *one = &host_flags[0];
    check(cudaMemcpyAsync(polled_flag, one, sizeof(int), cudaMemcpyDefault, copy_stream));
    check(cudaDeviceSynchronize());
    check(cudaFree(device_flag));
    check(cudaFreeHost(host_flags));
    check(cudaStreamDestroy(copy_stream));
    check(cudaStreamDestroy(kernel_stream));
}
