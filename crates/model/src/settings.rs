//! The parameters of a volume, in the form in which its pool, filesystem and device take them.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Provisioning {
    /// Every block is allocated from the start, and stays so.
    #[default]
    Thick,
    /// Blocks are allocated when written, and given back when trimmed.
    Thin,
}

/// How a volume lies on its pool's disks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VolumeLayout {
    pub provisioning: Provisioning,
    /// By default, as many as there is room for.
    pub stripes: Option<u32>,
    pub stripe_bytes: Option<u64>,
}

impl VolumeLayout {
    pub fn names_stripes(self) -> bool {
        self.stripes.is_some() || self.stripe_bytes.is_some()
    }
}

/// The owner and mode of a new filesystem's root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Root {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

impl Root {
    /// What `mkfs` gives it.
    pub const AS_MADE: Self = Self { uid: 0, gid: 0, mode: 0o755 };
}

/// Per second. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IoLimits {
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
    pub reads: Option<u64>,
    pub writes: Option<u64>,
}
