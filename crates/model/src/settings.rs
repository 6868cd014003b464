//! These types hold a volume's parameters in the form that its pool, filesystem and device take.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Provisioning {
    /// Every block is allocated from the start, and stays so.
    #[default]
    Thick,
    /// Blocks are allocated when written, and given back when trimmed.
    Thin,
}

/// A layout says how a volume lies on its pool's disks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VolumeLayout {
    pub provisioning: Provisioning,
    /// The default is as many stripes as the free space allows.
    pub stripes: Option<u32>,
    pub stripe_bytes: Option<u64>,
}

impl VolumeLayout {
    pub fn names_stripes(self) -> bool {
        self.stripes.is_some() || self.stripe_bytes.is_some()
    }
}

/// A new filesystem's root directory gets this owner and mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Root {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

impl Root {
    /// `mkfs` gives the root directory this owner and mode.
    pub const AS_MADE: Self = Self { uid: 0, gid: 0, mode: 0o755 };
}

/// Each limit is per second, and `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IoLimits {
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
    pub reads: Option<u64>,
    pub writes: Option<u64>,
}
