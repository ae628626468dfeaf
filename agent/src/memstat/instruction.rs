//! As much of x86-64 and aarch64 as choosing a place for a probe needs.

use iced_x86::{Code, Decoder, FlowControl, InstructionInfoFactory, OpAccess, Register};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Direct(u64),
    /// By the pointer at this address, which is an entry of the GOT.
    Through(u64),
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Branch(u64),
    Jump(Target),
    Call(Target),
    Return,
    Trap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub length: u64,
    pub flow: Flow,
    /// The kernel does it itself, and need not step over it.
    pub is_emulated: bool,
    /// How many of a call's first three arguments it leaves alone.
    pub kept_arguments: usize,
    pub keeps_frame: bool,
}

pub type Decode = fn(&[u8], u64) -> Option<Instruction>;

pub const NATIVE: Decode = if cfg!(target_arch = "x86_64") { x86_64 } else { aarch64 };

fn x86_64(code: &[u8], address: u64) -> Option<Instruction> {
    let decoded = Some(Decoder::with_ip(64, code, address, 0).decode()).filter(|decoded| !decoded.is_invalid())?;
    let direct = decoded.near_branch_target();
    let indirect = match decoded.is_ip_rel_memory_operand() {
        true => Target::Through(decoded.ip_rel_memory_address()),
        false => Target::Unknown,
    };
    let flow = match decoded.flow_control() {
        FlowControl::ConditionalBranch => Flow::Branch(direct),
        FlowControl::UnconditionalBranch => Flow::Jump(Target::Direct(direct)),
        FlowControl::IndirectBranch => Flow::Jump(indirect),
        FlowControl::Call if decoded.is_call_near() => Flow::Call(Target::Direct(direct)),
        FlowControl::Call | FlowControl::IndirectCall => Flow::Call(indirect),
        FlowControl::Return => Flow::Return,
        FlowControl::Interrupt | FlowControl::Exception => Flow::Trap,
        _ => Flow::Next,
    };
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(&decoded).used_registers();
    let keeps = |register: &Register| {
        let is_read = |access| matches!(access, OpAccess::Read | OpAccess::CondRead);
        used.iter().all(|used| used.register().full_register() != *register || is_read(used.access()))
    };
    Some(Instruction {
        length: decoded.len() as u64,
        flow,
        is_emulated: matches!(flow, Flow::Branch(_) | Flow::Jump(Target::Direct(_)) | Flow::Call(Target::Direct(_)))
            || matches!(decoded.code(), Code::Push_r64 | Code::Nopd),
        kept_arguments: [Register::RDI, Register::RSI, Register::RDX]
            .iter()
            .take_while(|&register| keeps(register))
            .count(),
        keeps_frame: [Register::RSP, Register::RBP].iter().all(keeps),
    })
}

fn aarch64(code: &[u8], address: u64) -> Option<Instruction> {
    let word = |at: usize| code.get(at..)?.first_chunk().map(|&bytes| u32::from_le_bytes(bytes));
    let bits = word(0)?;
    let signed = |value: u32, width: u32| i64::from((value << (32 - width)) as i32 >> (32 - width));
    let relative = |shift: u32, width| address.wrapping_add_signed(4 * signed(bits >> shift, width));
    let is = |mask: u32, pattern: u32| bits & mask == pattern;
    let flow = match word(4) {
        // A PLT entry: `adrp x16`, and `ldr x17` from that page.
        Some(load) if is(0x9f00_001f, 0x9000_0010) && load & 0xffc0_03ff == 0xf940_0211 => {
            let page = (address & !0xfff).wrapping_add_signed(signed(bits >> 5 << 2 | bits >> 29 & 3, 21) << 12);
            Flow::Jump(Target::Through(page + u64::from(load >> 10 & 0xfff) * 8))
        }
        _ if is(0xfc00_0000, 0x1400_0000) => Flow::Jump(Target::Direct(relative(0, 26))),
        _ if is(0xfc00_0000, 0x9400_0000) => Flow::Call(Target::Direct(relative(0, 26))),
        _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => Flow::Branch(relative(5, 19)),
        _ if is(0x7e00_0000, 0x3600_0000) => Flow::Branch(relative(5, 14)),
        _ if is(0xfeff_f000, 0xd65f_0000) => Flow::Return,
        _ if is(0xfeff_f000, 0xd63f_0000) => Flow::Call(Target::Unknown),
        _ if is(0xfeff_f000, 0xd61f_0000) => Flow::Jump(Target::Unknown),
        _ if is(0xffe0_001f, 0xd420_0000) || is(0xffff_0000, 0) => Flow::Trap,
        _ => Flow::Next,
    };
    // `bti` and `cmp`.
    let is_harmless = is(0xffff_ff3f, 0xd503_241f) || is(0x7f80_001f, 0x7100_001f) || is(0x7f20_001f, 0x6b00_001f);
    let is_emulated = !matches!(flow, Flow::Next | Flow::Trap);
    Some(Instruction {
        length: 4,
        flow,
        is_emulated,
        kept_arguments: if is_harmless { 3 } else { 0 },
        keeps_frame: is_harmless,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aarch64_branches_go_where_a_disassembler_says() {
        let flow = |words: &[u32]| aarch64(bytemuck::cast_slice(words), 0x1_0100).unwrap().flow;
        for (words, expected) in [
            (&[0x17ff_fffe][..], Flow::Jump(Target::Direct(0x1_00f8))),
            (&[0x9400_0003], Flow::Call(Target::Direct(0x1_010c))),
            (&[0x5400_0041], Flow::Branch(0x1_0108)),
            (&[0xb4ff_ffe0], Flow::Branch(0x1_00fc)),
            (&[0x3718_0060], Flow::Branch(0x1_010c)),
            (&[0xd65f_03c0], Flow::Return),
            (&[0xd65f_0bff], Flow::Return),
            (&[0xd63f_0040], Flow::Call(Target::Unknown)),
            (&[0xb000_0090, 0xf940_0e11], Flow::Jump(Target::Through(0x2_1018))),
            (&[0xa9bf_7bfd], Flow::Next),
        ] {
            assert_eq!(flow(words), expected, "{words:x?}");
        }
    }

    #[test]
    fn x86_instructions_say_which_arguments_they_change() {
        let facts =
            |code: &[u8]| x86_64(code, 0).map(|found| (found.kept_arguments, found.keeps_frame, found.is_emulated));
        assert_eq!(facts(&[0x48, 0x85, 0xff]), Some((3, true, false)), "test rdi, rdi");
        assert_eq!(facts(&[0x83, 0xc7, 0x07]), Some((0, true, false)), "add edi, 7");
        assert_eq!(facts(&[0x48, 0x89, 0xfa]), Some((2, true, false)), "mov rdx, rdi");
        assert_eq!(facts(&[0x41, 0x54]), Some((3, false, true)), "push r12");
    }
}
