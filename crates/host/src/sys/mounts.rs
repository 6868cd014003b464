//! This module wraps `statmount` and `listmount`, which Linux has from 6.8.

use std::ffi::{CStr, c_long};
use std::io;

use linux_raw_sys::general::{
    __NR_listmount, __NR_statmount, MNT_ID_REQ_SIZE_VER0, mnt_id_req, statmount,
};

use super::checked;

/// The kernel refuses a buffer that is too small for the strings, and cuts none of them short.
const STRING_BYTES: usize = 16 << 10;

#[repr(C)]
pub(crate) struct MountStatus {
    pub fields: statmount,
    strings: [u8; STRING_BYTES],
}

impl MountStatus {
    /// Returns the string at `offset`, if the kernel has filled the field that has this mask.
    pub fn string(&self, mask: u32, offset: u32) -> Option<&[u8]> {
        let rest = self.strings.get(offset as usize..).filter(|_| self.has(mask))?;
        Some(CStr::from_bytes_until_nul(rest).ok()?.to_bytes())
    }

    pub fn has(&self, mask: u32) -> bool {
        self.fields.mask & u64::from(mask) == u64::from(mask)
    }
}

fn request(unique_id: u64, param: u64) -> mnt_id_req {
    mnt_id_req { size: MNT_ID_REQ_SIZE_VER0, spare: 0, mnt_id: unique_id, param, mnt_ns_id: 0 }
}

pub(crate) fn status(unique_id: u64, mask: u32) -> io::Result<MountStatus> {
    let request = request(unique_id, mask.into());
    // SAFETY: the structure holds only integers, and the kernel writes no more than its size.
    unsafe {
        let mut status: MountStatus = std::mem::zeroed();
        let (number, size) = (c_long::from(__NR_statmount), size_of::<MountStatus>());
        checked(libc::syscall(number, &raw const request, &raw mut status, size, 0))?;
        Ok(status)
    }
}

/// Returns whether anything is mounted on or beneath the mount.
pub(crate) fn has_descendants(unique_id: u64) -> io::Result<bool> {
    let (number, request, mut first) = (c_long::from(__NR_listmount), request(unique_id, 0), 0_u64);
    // SAFETY: this call reads the request, and writes at most one id.
    let count = unsafe { libc::syscall(number, &raw const request, &raw mut first, 1_usize, 0) };
    checked(count).map(|()| count > 0)
}
