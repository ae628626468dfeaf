// Loads the SDK with dlopen, and counts what it does that a guest must not. Usage: guest LIBRARY
#define _GNU_SOURCE
#include <ubdiag/ubdiag.h>

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);

static _Thread_local int allocations;

void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return ++allocations, __libc_calloc(count, size); }
void* realloc(void* old, size_t size) { return ++allocations, __libc_realloc(old, size); }

static __typeof__(ubdiag_point)* point;
static __typeof__(ubdiag_record)* record;
static int faults;

static void* work(void* unused) {
    const int before = allocations;
    errno = EDOM;
    for (int call = 0; call < 1000; ++call) {
        const char name[] = {(char)('A' + call % 26), 0};
        const ubdiag_span span = UBDIAG_SPAN(point("Guest", name));
        record(&span, (uint64_t)1 << call % 40, 0);
    }
    faults += allocations - before + (errno != EDOM);
    return unused;
}

static int entries(const char* path) {
    int count = 0;
    DIR* directory = opendir(path);
    while (readdir(directory) != NULL) ++count;
    closedir(directory);
    return count;
}

int main(int count, char** arguments) {
    const int descriptors = entries("/proc/self/fd"), threads = entries("/proc/self/task");
    void* library = dlopen(arguments[count - 1], RTLD_NOW);
    *(void**)&point = dlsym(library, "ubdiag_point");
    *(void**)&record = dlsym(library, "ubdiag_record");
    work(NULL);
    printf("descriptors=%d threads=%d ", entries("/proc/self/fd") - descriptors, entries("/proc/self/task") - threads);
    for (int round = 0; round < 3; ++round) {
        pthread_t thread;
        pthread_create(&thread, NULL, work, NULL);
        pthread_join(thread, NULL);
    }
    dlclose(library);
    printf("allocations_or_errno_changes=%d\n", faults);
}
