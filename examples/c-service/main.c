// Counts the lines of standard input. Build it with: cc main.c $(pkg-config --cflags --libs ubdiag)
#include <ubdiag/ubdiag.h>

#include <stdio.h>

int main(void) {
    ubdiag_set_program("line_counter");
    const uint16_t read_point = ubdiag_point("Counter", "Read");
    const uint16_t print_point = ubdiag_point("Counter", "Print");
    char line[4096];
    for (long count = 1;; ++count) {
        ubdiag_span span = UBDIAG_SPAN(read_point);
        ubdiag_start(&span);
        if (fgets(line, sizeof line, stdin) == NULL) {
            ubdiag_abandon(&span);
            return 0;
        }
        ubdiag_next(&span, print_point, 0);
        ubdiag_end(&span, printf("%ld\n", count) < 0);
    }
}
