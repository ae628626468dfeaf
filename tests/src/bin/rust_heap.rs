//! A Rust program with the sampling allocator and a MemPoint. It says so when it holds its memory, and then waits.

use ubdiag::{Field, mem_key};

#[global_allocator]
static HEAP: ubdiag::heap::Sampled = ubdiag::heap::Sampled(std::alloc::System);

#[inline(never)]
fn fill_cache() -> Vec<Box<[u8]>> {
    let mut cache = Vec::with_capacity(200_000);
    for _ in 0..cache.capacity() {
        cache.push(vec![1; 1000].into_boxed_slice());
    }
    cache
}

#[inline(never)]
fn grow_and_drop() {
    let mut growing = Vec::new();
    for number in 0..10_000_000_u64 {
        growing.push(number);
    }
    std::hint::black_box(growing);
}

fn main() {
    let cache = std::thread::spawn(fill_cache).join().unwrap();
    grow_and_drop();
    let key = mem_key!("Cache", "Entry");
    let (first, mut second) = (key.track(&[0_u8; 100]), key.track(&cache[0][..200]));
    second.resize(500);
    drop(first);
    key.snapshot::<[u64; 4]>("entry", &[Field::vec("value", &Vec::<u8>::with_capacity(200))]);
    println!("ok");
    std::io::stdin().lines().count();
}
