package main

// #include <stdlib.h>
// __attribute__((noipa)) void from_go(void) { void* volatile block = malloc(100); free(block); }
import "C"

func init() { leaf = func() { C.from_go() } }
