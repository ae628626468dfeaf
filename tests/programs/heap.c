// Reads "COMMAND [COUNT | PATH]" lines, and answers each with one. It allocates only where it is told to.
#define _GNU_SOURCE
#include "heap.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// musl-gcc has no kernel headers.
#ifdef __GLIBC__
#include <linux/filter.h>
#include <linux/seccomp.h>
#endif

static struct entry {
    const char* site;
    size_t current, total, allocs, frees, peak;
} ledger[64];
static pthread_mutex_t ledger_lock = PTHREAD_MUTEX_INITIALIZER;
static struct block kept[1000000], early[10];
static volatile size_t too_much = SIZE_MAX / 4, nothing = 0;
static char answer[8192];

static struct entry* lock_entry(const char* site) {
    pthread_mutex_lock(&ledger_lock);
    struct entry* entry = ledger;
    while (entry->site != NULL && entry->site != site) ++entry;
    entry->site = site;
    return entry;
}

SITE struct block book(const char* site, void* address, size_t size) {
    if (address != NULL) {
        struct entry* entry = lock_entry(site);
        entry->current += size, entry->total += size, entry->allocs += 1;
        if (entry->current > entry->peak) entry->peak = entry->current;
        pthread_mutex_unlock(&ledger_lock);
    }
    return (struct block){address, size, site};
}

SITE void* unbook(struct block block) {
    if (block.address != NULL && block.site != NULL) {
        struct entry* entry = lock_entry(block.site);
        entry->current -= block.size, entry->frees += 1;
        pthread_mutex_unlock(&ledger_lock);
    }
    return block.address;
}

#define DEFINE_SITE(name, call) \
    SITE static struct block name(size_t size) { return book(__func__, call, size); }

DEFINE_SITE(site_malloc, malloc(size))
DEFINE_SITE(site_calloc, calloc(size / 4, 4))
DEFINE_SITE(site_memalign, memalign(256, size))
DEFINE_SITE(site_aligned_alloc, aligned_alloc(128, size))
DEFINE_SITE(site_valloc, valloc(size))
DEFINE_SITE(site_thread, malloc(size))
DEFINE_SITE(site_million, malloc(size))
DEFINE_SITE(site_shared, malloc(size))
DEFINE_SITE(site_small, malloc(size))
DEFINE_SITE(site_large, malloc(size))
DEFINE_SITE(site_churn, malloc(size))
DEFINE_SITE(site_leak, malloc(size))
DEFINE_SITE(chain5, malloc(size))

SITE static struct block site_posix_memalign(size_t alignment, size_t size) {
    void* address = kept;
    const int error = posix_memalign(&address, alignment, size);
    return book(__func__, error == 0 ? address : NULL, size);
}

SITE static struct block site_realloc(struct block old, size_t size) {
    void* const address = realloc(old.address, size);
    if (address == NULL && size != 0) return old;
    unbook(old);
    return book(__func__, address, size);
}

// The work after the call keeps the frame on the stack.
#define DEFINE_CALLER(name, callee)              \
    SITE static struct block name(size_t size) { \
        volatile char room[200] = {1};           \
        struct block block = callee(size);       \
        block.size *= (size_t)room[0];           \
        return block;                            \
    }

DEFINE_CALLER(chain4, chain5)
DEFINE_CALLER(chain3, chain4)
DEFINE_CALLER(chain2, chain3)
DEFINE_CALLER(chain1, chain2)
DEFINE_CALLER(first_caller, site_shared)
DEFINE_CALLER(second_caller, site_shared)

static void release(struct block block) { free(unbook(block)); }

static void family(void) {
    for (size_t round = 1; round <= 20; ++round) {
        struct block blocks[] = {site_malloc(round * 100),
                                 site_calloc(round * 40),
                                 site_memalign(round * 24),
                                 site_aligned_alloc(round * 128),
                                 site_valloc(round * 1000),
                                 site_posix_memalign(64, round * 70),
                                 site_malloc(too_much),
                                 site_calloc(too_much),
                                 site_posix_memalign(3, round * 8),
                                 site_posix_memalign(64, too_much),
                                 site_malloc(round << 18),
                                 site_malloc(nothing)};
        struct block moving = site_realloc(site_realloc(site_realloc(site_malloc(10), 300000), too_much), 290000);
        struct block fresh = site_realloc((struct block){0}, 77);
        if (round % 2 == 0) continue;
        for (size_t at = 0; at < sizeof blocks / sizeof *blocks; ++at) release(blocks[at]);
        release(moving);
        release(site_realloc(fresh, nothing));
    }
    // Their sizes are not known to an observer that came later.
    for (size_t at = 1; at < 10; ++at) free(early[at].address), early[at].address = NULL;
    site_realloc(early[0], 5000);
    early[0].address = NULL;
}

static void* allocate_on_thread(void* blocks) {
    for (size_t at = 0; at < 1000; ++at) ((struct block*)blocks)[at] = site_thread(at + 1);
    return NULL;
}

static void* free_on_thread(void* blocks) {
    for (size_t at = 0; at < 700; ++at) release(((struct block*)blocks)[at]);
    return NULL;
}

static void on_threads(void* (*work)(void*)) {
    pthread_t threads[4];
    for (size_t at = 0; at < 4; ++at) pthread_create(&threads[at], NULL, work, kept + 1000 * at);
    for (size_t at = 0; at < 4; ++at) pthread_join(threads[at], NULL);
}

// The row's peak is 5,000: neither its stacks' largest nor their sum.
static void overlap(void) {
    release(first_caller(4000));
    const struct block first = first_caller(2000), second = second_caller(3000);
    release(first), release(second);
}

// Sizes in a fixed cycle, which a sampler with a fixed gap would fall into step with.
static void mix(size_t count) {
    for (size_t at = 0; at < count; ++at) {
        memset(site_small(64).address, 1, 64);
        release(site_churn(448));
        if (at % 4096 == 0) memset(site_large(300000).address, 1, 300000);
    }
}

// Busy for ever. Every `period` blocks it leaks one; with 0 never.
static void* churn(void* period) {
    for (size_t number = 1;; ++number) {
        release(site_churn(64));
        if (period != NULL && number % (size_t)period == 0) memset(site_leak(256).address, 1, 256);
    }
    return NULL;
}

// Leaks this many bytes every 10 ms.
static void* drip(void* bytes) {
    for (;; usleep(10000)) memset(site_leak((size_t)bytes).address, 1, (size_t)bytes);
    return NULL;
}

static void start(void* (*work)(void*), size_t argument) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, (void*)argument);
}

static double cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

SITE static void time_pairs(size_t count) {
    const double began = cpu_ns();
    for (size_t at = 0; at < count; ++at) {
        void* volatile block = malloc(64);
        free(block);
    }
    snprintf(answer, sizeof answer, "%.2f", (cpu_ns() - began) / (double)count);
}

static void print_ledger(void) {
    char* end = answer;
    for (const struct entry* entry = ledger; entry->site != NULL; ++entry) {
        end += sprintf(end, "%c\"%s\":[%zu,%zu,%zu,%zu,%zu]", end == answer ? '{' : ',', entry->site, entry->current,
                       entry->total, entry->allocs, entry->frees, entry->peak);
    }
    strcpy(end, end == answer ? "{}" : "}");
}

// The child allocates and exits, or with `stays` goes on in the parent's place while that waits.
static void run_child(bool stays) {
    const pid_t child = fork();
    int status = 0;
    if (child == 0 && stays) {
        snprintf(answer, sizeof answer, "%d", getpid());
    } else if (child == 0) {
        for (size_t at = 0; at < 100; ++at) {
            void* volatile block = malloc(1 << 20);
            if (at % 2 == 0) free(block);
        }
        _exit(0);
    } else if (waitpid(child, &status, 0) != child || status != 0) {
        abort();
    } else if (stays) {
        exit(0);
    }
}

// No fork handler runs in it.
static void free_in_raw_child(void) {
    const long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) free(kept[0].address), _exit(0);
    waitpid((pid_t)child, NULL, 0);
}

static void forbid_opening(void) {
#ifdef __GLIBC__
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_openat, 0, 1),
                                  BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    const struct sock_fprog filter = {4, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) abort();
#endif
}

static void use_plugin(const char* path) {
    void* const plugin = dlopen(path, RTLD_NOW);
    void (*allocate)(void) = NULL;
    *(void**)&allocate = dlsym(plugin, "allocate");
    allocate();
    // Time for an observer to see the library before it goes.
    usleep(300000);
    dlclose(plugin);
}

static void obey(const char* command, char* argument, char** words) {
    const size_t count = strtoul(argument, NULL, 10);
#define ON(name) else if (strcmp(command, name) == 0)
    if (cpp_command != NULL && cpp_command(command, count)) return;
    ON("ready") return;
    ON("family") family();
    ON("threads") on_threads(allocate_on_thread), on_threads(free_on_thread);
    ON("overlap") overlap();
    ON("chain") for (size_t at = 0; at < count; ++at) chain1(32);
    ON("keep") for (size_t at = 0; at < count; ++at) kept[at] = site_million(16 + at % 48);
    ON("release") for (size_t at = 0; at < count; ++at) release(kept[at]);
    ON("mix") mix(count);
    ON("churn") start(churn, count);
    ON("drip") start(drip, count);
    ON("map") memset(mmap(NULL, count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, count);
    ON("time") time_pairs(count);
    ON("ledger") print_ledger();
    ON("fork") run_child(false);
    ON("become_child") run_child(true);
    ON("raw_fork") free_in_raw_child();
    ON("sandbox") forbid_opening();
    ON("exec") execv(words[0], words);
    ON("plugin") use_plugin(argument);
    else abort();
}

int main(int count, char** words) {
    for (size_t at = 0; at < 10; ++at) early[at] = (struct block){malloc(100 * (size_t)count), 0, NULL};
    for (;;) {
        char line[512] = "";
        for (size_t at = 0; at == 0 || line[at - 1] != '\n'; ++at) {
            if (read(0, line + at, 1) != 1) _exit(0);
        }
        char* argument = strtok(line, "\n");
        strcpy(answer, "ok");
        const char* const command = strsep(&argument, " ");
        obey(command, argument != NULL ? argument : line, words);
        if (write(1, answer, strlen(strcat(answer, "\n"))) < 0) return 1;
    }
}
