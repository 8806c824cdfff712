// GCC's OpenMP runtime, which is the one that PyTorch loads. It is called by name, because Clang's pragmas
// would need Clang's own runtime, which is a second pool and seldom installed.
#pragma once

#pragma GCC visibility push(default)
extern "C" {
int omp_get_max_threads();
int omp_get_thread_num();
int omp_in_parallel();
int omp_get_num_places();
int omp_get_place_num_procs(int place);
void omp_get_place_proc_ids(int place, int* processors);
void GOMP_parallel(void (*body)(void*), void* context, unsigned threads, unsigned flags);
}
#pragma GCC visibility pop
