fn main() {
    // UbDiag's own libraries end in .0, .1 and .2, and programs built against them must be recompiled.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libubdiag.so.3");
    // Counters and lanes outlive the plug-in that happened to load the library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
