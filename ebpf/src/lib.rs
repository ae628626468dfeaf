//! The kernel programs, as `scripts/build-ebpf.sh` built them from `programs/`. Their toolchain is fragile, so the
//! objects are checked in, and users need nothing but cargo.

mod shared;

pub use shared::*;

/// The ELF parser needs its input aligned.
#[repr(C, align(32))]
struct Aligned<Bytes: ?Sized>(Bytes);

#[cfg(target_arch = "x86_64")]
static ALIGNED: &Aligned<[u8]> = &Aligned(*include_bytes!("../objects/x86_64.o"));
#[cfg(target_arch = "aarch64")]
static ALIGNED: &Aligned<[u8]> = &Aligned(*include_bytes!("../objects/aarch64.o"));

pub fn object() -> &'static [u8] {
    &ALIGNED.0
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_objects_were_built_from_these_sources() {
        let mut check = std::process::Command::new("sha256sum");
        let checked = check.args(["--check", "--quiet", "objects/sha256"]).current_dir(env!("CARGO_MANIFEST_DIR"));
        assert!(checked.status().unwrap().success(), "run scripts/build-ebpf.sh");
    }
}
