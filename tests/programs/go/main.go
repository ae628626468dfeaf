// Answers each line after work that grows and moves goroutines' stacks, which a return probe on them would break.
package main

import (
	"bufio"
	"fmt"
	"os"
	"runtime"
	"sync"
)

var leaf = func() {}

func descend(depth int) int {
	var room [64]int
	if depth == 0 {
		leaf()
		return 0
	}
	room[depth%64] = descend(depth - 1)
	return room[0]
}

func main() {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); fmt.Println("ok") {
		var all sync.WaitGroup
		for number := 0; number < 2000; number++ {
			all.Add(1)
			go func(depth int) { descend(depth); all.Done() }(number % 200)
		}
		runtime.GC()
		all.Wait()
	}
}
