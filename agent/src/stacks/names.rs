//! Naming places. A name comes only from the very file that was mapped, or from debug information proven to be its.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use blazesym::MaybeDefault;
use blazesym::symbolize::source::{Elf, Kernel, Source};
use blazesym::symbolize::{CodeInfo, Input, Symbolizer};
use foldhash::HashMap;
use ubdiag_protocol::report::{Frame, Frames, Stack, file_name};

use super::{Binaries, Binary, Place};
use crate::process::path_of;

/// Templates can make a name megabytes long.
const LONGEST_NAME: usize = 1024;

#[derive(Default)]
pub struct Namer {
    pub frames: Frames,
    /// Code without a symbol goes by the start of its function, so that its samples add up.
    pub is_by_function: bool,
    known: HashMap<Place, Stack>,
    symbolizer: Option<Rc<Symbolizer>>,
}

impl Namer {
    /// Inlined functions make it longer than `places`.
    pub fn stack(&mut self, binaries: &[Arc<Binary>], places: &[Place]) -> Stack {
        let mut stack = Stack::with_capacity(places.len());
        for &place in places {
            if !self.known.contains_key(&place) {
                let frames = self.look_up(binaries, place).into_iter().map(|frame| self.frames.add(frame)).collect();
                self.known.insert(place, frames);
            }
            stack.extend(&self.known[&place]);
        }
        stack
    }

    /// Lets go of the parsed debug information, which may be hundreds of megabytes.
    pub fn rest(&mut self) {
        self.symbolizer = None;
    }

    fn look_up(&mut self, binaries: &[Arc<Binary>], Place { binary, address }: Place) -> Vec<Frame> {
        if binary == Binaries::KERNEL {
            let source = Source::Kernel(Kernel { vmlinux: MaybeDefault::None, debug_syms: false, ..Kernel::default() });
            let symbol = self
                .symbolizer()
                .symbolize_single(&source, Input::AbsAddr(address))
                .ok()
                .and_then(|found| found.into_sym());
            let function = symbol.map_or("[kernel]".into(), |symbol| demangle(&symbol.name));
            return vec![Frame { function, module: "[kernel]".into(), ..Frame::default() }];
        }
        let Some(binary) = binaries.get(binary as usize).filter(|_| binary != Binaries::UNKNOWN) else {
            return vec![Frame::called("[unknown]")];
        };
        self.symbols(binary, address).unwrap_or_else(|| {
            let function = self.is_by_function.then(|| binary.function_at(address)).flatten();
            let address = Some((binary.build_id.clone(), function.map_or(address, |function| function.start)));
            vec![Frame { module: file_name(&binary.path).into(), address, ..Frame::default() }]
        })
    }

    fn symbolizer(&mut self) -> &Symbolizer {
        self.symbolizer.get_or_insert_with(shared_symbolizer)
    }

    /// Innermost first.
    fn symbols(&mut self, binary: &Binary, address: u64) -> Option<Vec<Frame>> {
        let contents = binary.contents.as_ref()?;
        let symbolizer = self.symbolizer();
        let with_dwarf = contents.debug_file.as_ref().or(contents.has_dwarf.then_some(&contents.file));
        let mut sources = with_dwarf.map(|file| (file, true)).into_iter().chain([(&contents.file, false)]);
        let symbol = sources.find_map(|(file, debug_syms)| {
            let source = Source::Elf(Elf { debug_syms, ..Elf::new(path_of(file)) });
            let symbol = symbolizer.symbolize_single(&source, Input::VirtOffset(address)).ok()?.into_sym()?;
            // A symbol without a size would otherwise name all the stripped code that follows it.
            let covers = || {
                symbol.size.is_some()
                    || symbol.code_info.is_some()
                    || binary.function_at(address).map_or(address, |function| function.start) == symbol.addr
            };
            (!symbol.name.is_empty() && covers()).then_some(symbol)
        })?;
        let inlined = symbol.inlined.iter().rev().map(|inlined| (&inlined.name, inlined.code_info.as_ref()));
        let all = inlined.chain([(&symbol.name, symbol.code_info.as_deref())]).filter(|(name, _)| !name.is_empty());
        Some(
            all.map(|(name, info)| Frame {
                function: demangle(name),
                is_rust: is_rust(name),
                source: info.and_then(source),
                module: file_name(&binary.path).into(),
                address: None,
            })
            .collect(),
        )
    }
}

/// The targets of one job share it, so that a binary is parsed once however many processes run it.
fn shared_symbolizer() -> Rc<Symbolizer> {
    thread_local!(static SHARED: RefCell<Weak<Symbolizer>> = const { RefCell::new(Weak::new()) });
    SHARED.with_borrow(Weak::upgrade).unwrap_or_else(|| {
        // Our paths are those of descriptors, whose numbers are reused, so each look-up must check which file it is.
        let builder = Symbolizer::builder().enable_auto_reload(true).enable_demangling(false);
        // It must not look for files by itself: their paths are the process's, and may be a container's.
        let new = Rc::new(builder.set_debug_dirs(Some([""; 0])).build());
        SHARED.set(Rc::downgrade(&new));
        new
    })
}

fn source(info: &CodeInfo) -> Option<(String, u32)> {
    Some((info.to_path().to_string_lossy().into_owned(), info.line?))
}

/// The older form is a C++ name that ends in a hash.
fn is_rust(symbol: &str) -> bool {
    (symbol.starts_with("_R") || symbol.contains("17h")) && rustc_demangle::try_demangle(symbol).is_ok()
}

/// Without parameters and return type, which blazesym's own demangling keeps. A name then begins with its namespace.
fn demangle(symbol: &str) -> String {
    // The compiler's clones, such as `.cold` and `.isra.0`, are the function still.
    let plain = symbol.split(['.', '@']).next().filter(|plain| !plain.is_empty()).unwrap_or(symbol);
    let is_c_clone =
        [".cold", ".part.", ".isra.", ".constprop.", ".lto_priv.", "@"].iter().any(|mark| symbol.contains(mark));
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let cpp = || cpp_demangle::Symbol::new(plain).ok()?.demangle_with_options(&options).ok();
    let mut name = match rustc_demangle::try_demangle(symbol) {
        Ok(rust) if is_rust(symbol) => format!("{rust:#}"),
        _ if symbol.starts_with("_Z") => cpp().unwrap_or_else(|| symbol.into()),
        _ => if is_c_clone { plain } else { symbol }.into(),
    };
    name.truncate(name.floor_char_boundary(LONGEST_NAME));
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_each_language_come_out_as_they_are_written() {
        for (symbol, name) in [
            ("_Z12WorkloadLeaki.cold", "WorkloadLeak"),
            (
                "_ZNSt6vectorIiSaIiEE17_M_realloc_insertIJiEEEvN9__gnu_cxx17__normal_iteratorIPiS1_EEDpOT_",
                "std::vector<int, std::allocator<int> >::_M_realloc_insert<int>",
            ),
            ("_ZN5alloc7raw_vec11finish_grow17h0123456789abcdefE", "alloc::raw_vec::finish_grow"),
            ("parse.isra.0", "parse"),
            ("runtime.mallocgc", "runtime.mallocgc"),
            ("f", "f"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }
}
