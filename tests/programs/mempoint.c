// MemPoint from C. It says so when it has counted, and then waits for the end of its input.
#include <stdio.h>
#include <ubdiag/ubdiag.h>

int main(void) {
    const uint32_t key = ubdiag_mem_key("Cache", "Entry");
    const ubdiag_mem_field fields[] = {{"value", 16, 200, 1}};
    ubdiag_mem_enter(key, 100, 1);
    ubdiag_mem_enter(key, 200, 2);
    ubdiag_mem_resize(key, 200, 500, 2);
    ubdiag_mem_leave(key, 100, 1);
    ubdiag_mem_snapshot(key, "entry", 24, fields, 1);
    puts("ok");
    fflush(stdout);
    return getchar() != EOF;
}
