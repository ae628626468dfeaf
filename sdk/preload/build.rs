fn main() {
    // The library changes its own table of symbols, which must then share no page with code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,separate-code");
}
