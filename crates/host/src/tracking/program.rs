//! This is the BPF program, which runs whenever a bio is submitted to any device.
//!
//! For a bio that writes, it looks up each reader's bitmap of that device. It adds the bio's
//! sectors to the bitmap's count, and then marks its blocks. The order matters: whoever sees a mark
//! can rely on the count to tell whether that write has completed.

use std::os::fd::OwnedFd;

use super::assembler::Condition::{Above, AtMost, Equal};
use super::assembler::Operation::{Add, And, Or, Set, ShiftLeft, ShiftRight, Subtract, Xor};
use super::assembler::Register::{R0, R1, R2, R6, R7, R8, R9, Stack};
use super::assembler::Width::{U32, U64};
use super::assembler::{Assembler, Jump};
use super::bitmap::Bitmaps;
use super::btf::{self, Layout};
use crate::Result;
use crate::step::step;
use crate::sys::bpf::{self, Instruction};

/// The kernel lets a program read a bio only under a licence that is compatible with its own.
const LICENCE: &std::ffi::CStr = c"Dual MIT/GPL";

// These are places in the stack. The device and the reader are the key of a bitmap.
const DEVICE: i16 = -8;
const READER: i16 = -4;
const ENTRY: i16 = -12;
const SECTORS: i16 = -24;
const FIRST_BLOCK: i16 = -32;
const LAST_BLOCK: i16 = -40;

/// Starts the program for the readers `0..readers`, and returns its link.
pub(super) fn attach(bitmaps: &Bitmaps, readers: u8) -> Result<OwnedFd> {
    let layout = step("read the kernel's types from", btf::PATH.as_ref(), Layout::of_kernel)?;
    let code = assemble(layout, bpf::number(bitmaps.descriptor()), readers);
    step("attach a BPF program to", "block_bio_queue".as_ref(), || {
        bpf::attach(&code, layout.tracepoint, LICENCE)
    })
}

fn assemble(layout: Layout, bitmaps: u32, readers: u8) -> Vec<Instruction> {
    let mut code = Assembler::default();
    code.load(R6, U64, (R1, 0));
    // Writes, discards and zeroing all have odd operation codes.
    code.load(R1, U32, (R6, layout.bio_operation));
    code.apply(R1, And, 1);
    let only_reads = code.jump_if(R1, Equal, 0);
    code.load(R1, U32, (R6, layout.bio_bytes));
    code.apply(R1, ShiftRight, 9);
    let only_flushes = code.jump_if(R1, Equal, 0);
    code.store((Stack, SECTORS), U64, R1);

    // A block has 128 sectors.
    code.load(R2, U64, (R6, layout.bio_sector));
    code.apply(R1, Add, R2);
    code.apply(R1, Subtract, 1);
    code.apply(R1, ShiftRight, 7);
    code.store((Stack, LAST_BLOCK), U64, R1);
    code.apply(R2, ShiftRight, 7);
    code.store((Stack, FIRST_BLOCK), U64, R2);

    code.load(R1, U64, (R6, layout.bio_device));
    code.load(R1, U32, (R1, layout.device_number));
    code.store((Stack, DEVICE), U32, R1);
    (0..readers).for_each(|reader| note_for_reader(&mut code, bitmaps, reader));
    code.land([only_reads, only_flushes]);
    code.finish()
}

fn note_for_reader(code: &mut Assembler, bitmaps: u32, reader: u8) {
    code.apply(R1, Set, i32::from(reader));
    code.store((Stack, READER), U32, R1);
    code.set_to_map(R1, bitmaps);
    let mut done = vec![code.look_up(DEVICE)];
    code.apply(R6, Set, R0);

    // The count is the first word of the first entry.
    code.apply(R1, Set, 0);
    done.push(look_up_entry(code));
    code.load(R1, U64, (Stack, SECTORS));
    code.atomic_add((R0, 0), R1);

    code.load(R7, U64, (Stack, FIRST_BLOCK));
    code.load(R8, U64, (Stack, LAST_BLOCK));
    code.apply(R1, Set, R8);
    code.apply(R1, Subtract, R7);
    let is_large = code.jump_if(R1, Above, 63);
    // Up to 64 bits lie in at most two words.
    (0..2).for_each(|_| done.extend(mark_word(code, Level::Fine)));
    done.push(code.jump());

    // A bio's size has 32 bits, so it touches at most 1,025 coarse bits, in at most 17 words.
    code.land([is_large]);
    code.apply(R7, ShiftRight, 6);
    code.apply(R8, ShiftRight, 6);
    (0..17).for_each(|_| done.extend(mark_word(code, Level::Coarse)));
    code.land(done);
}

/// Sets `R0` to the entry of the bitmap in `R6` that has the index in `R1`.
fn look_up_entry(code: &mut Assembler) -> Jump {
    code.store((Stack, ENTRY), U32, R1);
    code.apply(R1, Set, R6);
    code.look_up(ENTRY)
}

#[derive(PartialEq)]
enum Level {
    Fine,
    Coarse,
}

/// Sets those of the bits from `R7` to `R8` that lie in one word, and moves `R7` to the next word.
/// The returned jumps are taken if no bit is left, or the bitmap has ended.
fn mark_word(code: &mut Assembler, level: Level) -> [Jump; 2] {
    code.apply(R1, Set, R7);
    code.apply(R1, And, 63);
    code.apply(R9, Set, -1);
    code.apply(R9, ShiftLeft, R1);
    code.apply(R7, Or, 63);
    let fills_word = code.jump_if(R7, AtMost, R8);
    code.apply(R1, Set, R8);
    code.apply(R1, And, 63);
    code.apply(R1, Xor, 63);
    code.apply(R2, Set, -1);
    code.apply(R2, ShiftRight, R1);
    code.apply(R9, And, R2);
    code.land([fills_word]);

    // The entries after the first have one coarse word, and then 64 fine ones.
    code.apply(R1, Set, R7);
    code.apply(R1, ShiftRight, if level == Level::Fine { 12 } else { 6 });
    code.apply(R1, Add, 1);
    let has_ended = look_up_entry(code);
    if level == Level::Fine {
        code.apply(R1, Set, R7);
        code.apply(R1, ShiftRight, 6);
        code.apply(R1, And, 63);
        code.apply(R1, Add, 1);
        code.apply(R1, ShiftLeft, 3);
        code.apply(R0, Add, R1);
    }
    code.atomic_or((R0, 0), R9);
    code.apply(R7, Add, 1);
    [has_ended, code.jump_if(R7, Above, R8)]
}
