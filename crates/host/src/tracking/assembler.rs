//! This module encodes BPF instructions, so that building Holdfast needs no compiler for them.

use crate::sys::bpf::Instruction;

#[derive(Clone, Copy)]
pub(super) enum Register {
    /// This holds the result of a call. Calls take their arguments in `R1` and `R2`, and overwrite
    /// both.
    R0 = 0,
    R1 = 1,
    R2 = 2,
    /// Calls preserve this register and those after it.
    R6 = 6,
    R7 = 7,
    R8 = 8,
    R9 = 9,
    Stack = 10,
}

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(Register),
    Constant(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self::Constant(constant)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Add = 0x00,
    Subtract = 0x10,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    ShiftRight = 0x70,
    Xor = 0xa0,
    Set = 0xb0,
}

/// The comparisons are unsigned.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    Equal = 0x10,
    Above = 0x20,
    AtMost = 0xb0,
}

#[derive(Clone, Copy)]
pub(super) enum Width {
    U32 = 0x00,
    U64 = 0x18,
}

/// A jump goes forward, to where [`Assembler::land`] is called with it.
#[must_use]
pub(super) struct Jump(usize);

#[derive(Default)]
pub(super) struct Assembler(Vec<Instruction>);

impl Assembler {
    fn push(&mut self, code: u8, target: Register, source: u8, offset: i16, constant: i32) {
        let (low, high) = (target as u8, source);
        let registers = if cfg!(target_endian = "big") { low << 4 | high } else { high << 4 | low };
        self.0.push(Instruction { code, registers, offset, constant });
    }

    fn with_operand(&mut self, code: u8, target: Register, operand: Operand) {
        match operand {
            Operand::Register(source) => self.push(code | 0x08, target, source as u8, 0, 0),
            Operand::Constant(constant) => self.push(code, target, 0, 0, constant),
        }
    }

    /// Applies the operation to all 64 bits of `target`.
    pub fn apply(&mut self, target: Register, operation: Operation, operand: impl Into<Operand>) {
        self.with_operand(0x07 | operation as u8, target, operand.into());
    }

    pub fn load(&mut self, target: Register, width: Width, (base, offset): (Register, i16)) {
        self.push(0x61 | width as u8, target, base as u8, offset, 0);
    }

    pub fn store(&mut self, (base, offset): (Register, i16), width: Width, source: Register) {
        self.push(0x63 | width as u8, base, source as u8, offset, 0);
    }

    /// Adds to a word atomically, and before any later access. It overwrites `source`.
    pub fn atomic_add(&mut self, word: (Register, i16), source: Register) {
        const FETCH: i32 = 1;
        self.push(0xdb, word.0, source as u8, word.1, Operation::Add as i32 | FETCH);
    }

    pub fn atomic_or(&mut self, word: (Register, i16), source: Register) {
        self.push(0xdb, word.0, source as u8, word.1, Operation::Or as i32);
    }

    pub fn set_to_map(&mut self, target: Register, descriptor: u32) {
        const IS_DESCRIPTOR: u8 = 1;
        self.push(0x18, target, IS_DESCRIPTOR, 0, descriptor.cast_signed());
        self.push(0, Register::R0, 0, 0, 0);
    }

    /// Sets `R0` to the entry of the map in `R1` whose key is at this place in the stack. The
    /// returned jump is taken if there is none.
    pub fn look_up(&mut self, key: i16) -> Jump {
        const MAP_LOOKUP_ELEM: i32 = 1;
        self.apply(Register::R2, Operation::Set, Register::Stack);
        self.apply(Register::R2, Operation::Add, i32::from(key));
        self.push(0x85, Register::R0, 0, 0, MAP_LOOKUP_ELEM);
        self.jump_if(Register::R0, Condition::Equal, 0)
    }

    pub fn jump_if(&mut self, left: Register, is: Condition, right: impl Into<Operand>) -> Jump {
        self.with_operand(0x05 | is as u8, left, right.into());
        Jump(self.0.len())
    }

    pub fn jump(&mut self) -> Jump {
        self.push(0x05, Register::R0, 0, 0, 0);
        Jump(self.0.len())
    }

    pub fn land(&mut self, jumps: impl IntoIterator<Item = Jump>) {
        for Jump(from) in jumps {
            // The kernel refuses a jump that leaves the program.
            let distance = self.0.len().saturating_sub(from).try_into().unwrap_or(i16::MIN);
            if let Some(jump) = self.0.get_mut(from.saturating_sub(1)) {
                jump.offset = distance;
            }
        }
    }

    pub fn finish(mut self) -> Vec<Instruction> {
        self.apply(Register::R0, Operation::Set, 0);
        self.push(0x95, Register::R0, 0, 0, 0);
        self.0
    }
}
