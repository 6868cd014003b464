//! What each call must answer and leave behind, in whatever order the calls come.

use crate::support::{Code, MIB};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Stage,
    Publish,
    Unpublish,
    Unstage,
    Expand(i64),
    Modify(u32),
    Delete,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub is_deleted: bool,
    pub is_staged: bool,
    pub is_published: bool,
    pub size_bytes: i64,
    pub lost_after_seconds: Option<u32>,
    /// Of the last write that was synced.
    pub checksum: Option<String>,
}

impl Model {
    pub fn any_call(&self, chance: &mut holdfast_test_support::Rng) -> Call {
        match chance.u8(..16) {
            0..3 => Call::Stage,
            3..7 => Call::Publish,
            7..9 => Call::Unpublish,
            9..11 => Call::Unstage,
            // Now and then less than it has, as from a late repeat.
            11..13 => Call::Expand(self.size_bytes + chance.i64(-1..3) * 4 * MIB),
            13..15 => Call::Modify(chance.u32(1..60)),
            _ => Call::Delete,
        }
    }

    pub fn apply(&mut self, call: Call) -> Code {
        match call {
            Call::Unpublish => self.is_published = false,
            Call::Unstage if self.is_published => return Code::FailedPrecondition,
            Call::Unstage => self.is_staged = false,
            Call::Delete if self.is_staged => return Code::FailedPrecondition,
            Call::Delete => self.is_deleted = true,
            _ if self.is_deleted => return Code::NotFound,
            Call::Stage => self.is_staged = true,
            Call::Publish => (self.is_staged, self.is_published) = (true, true),
            Call::Expand(bytes) => self.size_bytes = self.size_bytes.max(bytes),
            Call::Modify(seconds) => self.lost_after_seconds = Some(seconds),
        }
        Code::Ok
    }
}
