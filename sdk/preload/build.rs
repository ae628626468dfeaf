fn main() {
    // The library changes its own table of symbols, which must then share no page with code.
    // Zig's linker always lays it out so, and refuses the flag.
    if !std::env::var("RUSTC_LINKER").is_ok_and(|linker| linker.contains("zigcc")) {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,separate-code");
    }
}
