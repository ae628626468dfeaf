//! Following a function's code, to find its return instructions and the cheapest place for a probe on its entry.
//!
//! A probe inside an instruction would corrupt the program. So the walk begins at a symbol, follows only branches, and
//! never runs on past the end of a function, as it would after a call that does not return.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::instruction::{Flow, Instruction, NATIVE, Target};
use crate::stacks::Binary;

const MOST_INSTRUCTIONS: usize = 50_000;
/// A probe is moved at most this many instructions into its function.
const PROLOGUE: usize = 16;

pub struct Code<'a> {
    pub binary: &'a Binary,
    /// The addresses, and the entries of the GOT, of the functions that are probed in their own right.
    pub probed: &'a HashSet<u64>,
    /// The entries of the GOT that are for this file's own functions.
    pub own_functions: &'a HashMap<u64, u64>,
}

#[derive(Default)]
pub struct Paths {
    /// The return instructions that can be reached without a call of a probed function.
    pub returns: BTreeSet<u64>,
    /// It may leave by a jump to where we cannot follow.
    pub has_unknown_exit: bool,
}

impl Code<'_> {
    pub fn instruction(&self, address: u64) -> Option<Instruction> {
        NATIVE(self.binary.code_from(address)?, address)
    }

    /// Looks through a PLT entry.
    fn resolve(&self, target: Target) -> Target {
        let Target::Direct(address) = target else { return target };
        let is_landing_pad =
            |first: &Instruction| first.flow == Flow::Next && first.kept_arguments == 3 && first.keeps_frame;
        let jump = address + self.instruction(address).filter(is_landing_pad).map_or(0, |pad| pad.length);
        match self.instruction(jump).map(|jump| jump.flow) {
            Some(Flow::Jump(through @ Target::Through(_))) if !self.probed.contains(&address) => through,
            _ => target,
        }
    }

    fn is_probed(&self, target: Target) -> bool {
        matches!(self.resolve(target), Target::Direct(address) | Target::Through(address) if self.probed.contains(&address))
    }

    /// `None` if the function's extent is not known, or it is too large to be an allocator's.
    pub fn paths(&self, entry: u64) -> Option<Paths> {
        let (mut paths, mut seen, mut waiting) = (Paths::default(), HashSet::new(), vec![entry]);
        self.binary.function_at(entry)?;
        while let Some(address) = waiting.pop() {
            if !seen.insert(address) {
                continue;
            }
            let instruction = self.instruction(address).filter(|_| seen.len() < MOST_INSTRUCTIONS)?;
            let (jump, goes_on) = match instruction.flow {
                Flow::Next => (None, true),
                Flow::Branch(target) => (Some(Target::Direct(target)), true),
                Flow::Jump(target) => (Some(target), false),
                Flow::Call(target) => (None, !self.is_probed(target)),
                Flow::Return | Flow::Trap => (None, false),
            };
            paths.returns.extend((instruction.flow == Flow::Return).then_some(address));
            let next = address + instruction.length;
            waiting.extend(Some(next).filter(|next| {
                goes_on && self.binary.function_at(address).is_some_and(|function| function.contains(next))
            }));
            match jump.filter(|&target| !self.is_probed(target)).map(|target| self.resolve(target)) {
                Some(Target::Direct(target)) => waiting.push(target),
                Some(Target::Through(entry)) if self.own_functions.contains_key(&entry) => {
                    waiting.push(self.own_functions[&entry])
                }
                Some(_) => paths.has_unknown_exit = true,
                None => {}
            }
        }
        Some(paths)
    }

    /// The first instruction that the kernel emulates, if all before it leave the call as it came. Else the entry.
    pub fn cheap_entry(&self, entry: u64, arguments: usize, needs_frame: bool) -> u64 {
        let mut address = entry;
        for _ in 0..PROLOGUE {
            match self.instruction(address) {
                Some(next) if next.is_emulated && !self.is_branched_to(entry, address) => return address,
                Some(next)
                    if next.flow == Flow::Next
                        && next.kept_arguments >= arguments
                        && (next.keeps_frame || !needs_frame) =>
                {
                    address += next.length
                }
                _ => break,
            }
        }
        entry
    }

    /// Whether a loop could pass `site` again without a new call.
    fn is_branched_to(&self, entry: u64, site: u64) -> bool {
        let Some(function) = self.binary.function_at(entry).filter(|_| site != entry) else { return site != entry };
        let mut address = entry;
        while address < function.end {
            let Some(Instruction { length, flow, .. }) = self.instruction(address) else { return true };
            if matches!(flow, Flow::Branch(target) | Flow::Jump(Target::Direct(target)) if (entry + 1..=site).contains(&target))
            {
                return true;
            }
            address += length;
        }
        false
    }
}
