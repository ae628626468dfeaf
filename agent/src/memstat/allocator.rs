//! Which instructions to probe, for whichever allocators a process has mapped.
//!
//! C functions get a return probe. `operator new` never does, since an exception cannot pass one. Where it is built on
//! `malloc` it needs no probe at all, and elsewhere its return instructions are probed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget, SymbolKind};
use ubdiag_ebpf::{Site, site};
use ubdiag_protocol::report::file_name;

use super::code::Code;
use crate::probes::Probe;
use crate::stacks::{Binary, Elf};

/// With `_` for a space, so that this program does not pass for having them itself.
const SIGNATURES: [(&str, &str); 3] = [
    ("jemalloc", "<jemalloc>:_Error_in"),
    ("tcmalloc", "tcmalloc:_allocation_failed"),
    ("mimalloc", "mimalloc:_warning:"),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// Of the names at one address, the first here decides.
    New,
    Allocate(u8),
    Free,
    Delete,
    Notify(u8),
}

fn role(symbol: &[u8]) -> Option<Role> {
    let prefixes: [&[u8]; 3] = [b"je_", b"_rjem_", b"tc_"];
    Some(match prefixes.iter().find_map(|&prefix| symbol.strip_prefix(prefix)).unwrap_or(symbol) {
        b"malloc" | b"valloc" | b"pvalloc" | b"mallocx" => Role::Allocate(site::MALLOC),
        b"calloc" => Role::Allocate(site::CALLOC),
        b"memalign" | b"aligned_alloc" => Role::Allocate(site::MEMALIGN),
        b"posix_memalign" => Role::Allocate(site::POSIX_MEMALIGN),
        b"realloc" | b"rallocx" => Role::Allocate(site::REALLOC),
        b"free" | b"free_sized" | b"free_aligned_sized" | b"dallocx" | b"sdallocx" => Role::Free,
        b"_dl_debug_state" => Role::Notify(site::LIBRARIES),
        b"dlclose" => Role::Notify(site::UNLOAD),
        [b'_', b'Z', b'n', b'w' | b'a', b'm', rest @ ..] if is_standard(rest) => Role::New,
        [b'_', b'Z', b'd', b'l' | b'a', b'P', b'v', rest @ ..]
            if is_standard(rest.strip_prefix(b"m").unwrap_or(rest)) =>
        {
            Role::Delete
        }
        _ => return None,
    })
}

/// The further parameters of an operator that is no placement form.
fn is_standard(parameters: &[u8]) -> bool {
    matches!(parameters.strip_prefix(b"St11align_val_t").unwrap_or(parameters), b"" | b"RKSt9nothrow_t")
}

pub fn is_go(executable: &Binary) -> bool {
    executable
        .elf()
        .is_some_and(|elf| [".go.buildinfo", ".gopclntab"].iter().any(|name| elf.section_by_name(name).is_some()))
}

/// `mapped` has each binary with its bias. `executable` is one of them.
pub fn probes(mapped: &[(Arc<Binary>, u64)], executable: Option<&Binary>) -> Result<Vec<Probe>> {
    let mut probes = Vec::new();
    for (binary, bias) in mapped {
        let before = probes.len();
        if let Some(elf) = binary.elf() {
            add_probes(binary, &elf, *bias, &mut probes)?;
        }
        if executable.is_some_and(|executable| std::ptr::eq(executable, &**binary))
            && !probes[before..].iter().any(|probe| probe.has_return_probe)
            && let Some(allocator) = signature(binary)
        {
            bail!(
                "the program has {allocator} built in, with no symbol to follow it by; run a build that is not stripped, or in Rust use ubdiag::heap::Sampled"
            );
        }
    }
    let has = |kind| probes.iter().any(|probe| probe.site.kind == kind);
    if !has(site::MALLOC) || !has(site::FREE) {
        ensure!(
            !executable.is_some_and(is_go),
            "it is a Go program, whose heap is not malloc's; use Go's own heap profile"
        );
        bail!(
            "no malloc and free were found in what it has mapped; if it is static and stripped, run a build with symbols"
        );
    }
    Ok(probes)
}

fn signature(binary: &Binary) -> Option<&'static str> {
    let elf = binary.elf()?;
    let constants = elf.section_by_name(".rodata")?.data().ok()?;
    let is_there = |text: &str| memchr::memmem::find(constants, text.replace('_', " ").as_bytes()).is_some();
    SIGNATURES.into_iter().find(|(_, text)| is_there(text)).map(|(name, _)| name)
}

fn add_probes(binary: &Arc<Binary>, elf: &Elf, bias: u64, probes: &mut Vec<Probe>) -> Result<()> {
    let mut functions = BTreeMap::<u64, Role>::new();
    for symbol in elf
        .dynamic_symbols()
        .chain(elf.symbols())
        .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition())
    {
        if let Some(role) = symbol.name_bytes().ok().and_then(role) {
            functions.entry(symbol.address()).and_modify(|known| *known = role.min(*known)).or_insert(role);
        }
    }
    if functions.is_empty() {
        return Ok(());
    }
    let (imports, own_functions) = got(elf);
    // What `new` is built on, and what `delete` is: a `new` that calls `free` has still to be followed.
    let [allocating, freeing] = [Role::New..=Role::Allocate(u8::MAX), Role::Free..=Role::Delete].map(|roles| {
        let all = functions.iter().chain(imports.iter().map(|(entry, role)| (entry, role)));
        HashSet::from_iter(all.filter(|(_, role)| roles.contains(role)).map(|(&address, _)| address))
    });
    for (&entry, &role) in &functions {
        let code = Code {
            binary,
            probed: if role == Role::Delete { &freeing } else { &allocating },
            own_functions: &own_functions,
        };
        let mut add = |address, kind, has_return_probe| {
            let is_stepped = code.instruction(address).is_none_or(|instruction| !instruction.is_emulated).into();
            if !probes.iter().any(|probe| (probe.address, probe.bias) == (address, bias)) {
                probes.push(Probe {
                    binary: binary.clone(),
                    address,
                    bias,
                    site: Site { kind, is_stepped },
                    has_return_probe,
                });
            }
        };
        match role {
            Role::Allocate(kind) => {
                let arguments = if kind == site::POSIX_MEMALIGN { 3 } else { 1 + usize::from(kind != site::MALLOC) };
                add(code.cheap_entry(entry, arguments, true), kind, true);
            }
            Role::Delete
                if code.paths(entry).is_some_and(|paths| paths.returns.is_empty() && !paths.has_unknown_exit) => {}
            Role::Free | Role::Delete => add(code.cheap_entry(entry, 1, false), site::FREE, false),
            Role::Notify(kind) => add(entry, kind, false),
            Role::New => match code.paths(entry) {
                Some(paths) if !paths.returns.is_empty() => {
                    add(code.cheap_entry(entry, 1, true), site::NEW, false);
                    paths.returns.into_iter().for_each(|address| add(address, site::NEW_RETURN, false));
                }
                Some(paths) if !paths.has_unknown_exit => {}
                _ => bail!(
                    "the operator new of {} cannot be followed to its returns; start the program under 'ubdiag run --heap'",
                    file_name(&binary.path)
                ),
            },
        }
    }
    Ok(())
}

/// The entries of the GOT that are for allocators' functions, and those for the file's own.
fn got(elf: &Elf) -> (Vec<(u64, Role)>, HashMap<u64, u64>) {
    let (mut imports, mut own) = (Vec::new(), HashMap::new());
    for (entry, relocation) in elf.dynamic_relocations().into_iter().flatten() {
        if let RelocationTarget::Symbol(index) = relocation.target()
            && let Some(symbol) = elf.dynamic_symbol_table().and_then(|table| table.symbol_by_index(index).ok())
        {
            imports.extend(symbol.name_bytes().ok().and_then(role).map(|role| (entry, role)));
            own.extend(
                (symbol.kind() == SymbolKind::Text && symbol.is_definition()).then_some((entry, symbol.address())),
            );
        }
    }
    (imports, own)
}
