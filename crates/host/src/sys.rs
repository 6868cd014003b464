//! This module wraps the calls that rustix has no safe form of. All of Holdfast's `unsafe` is here.
#![allow(unsafe_code)]

pub(crate) mod bpf;
pub(crate) mod helpers;
pub(crate) mod mounts;

use std::ffi::{c_int, c_long, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use linux_raw_sys::general::{F_SETSIG, mount_attr};
use linux_raw_sys::ioctl::{BLKDISCARD, BLKRASET, BLKROSET, EXT4_IOC_RESIZE_FS, FIFREEZE, FITHAW};
use linux_raw_sys::loop_device::{
    LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_ADD, LOOP_CTL_REMOVE, LOOP_GET_STATUS64,
    LOOP_SET_CAPACITY, LOOP_SET_STATUS64, loop_config, loop_info64,
};
use rustix::ioctl::opcode;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

fn checked(status: impl Into<c_long>) -> io::Result<()> {
    if status.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The argument of each of these ioctls is a plain number.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    AddLoop(u32),
    RemoveLoop(u32),
    ClearLoop,
    RereadLoopSize,
    SetReadAheadSectors(u32),
    Freeze,
    Thaw,
}

pub(crate) fn request(file: &File, request: Request) -> io::Result<()> {
    let (code, number) = match request {
        Request::AddLoop(index) => (LOOP_CTL_ADD, index),
        Request::RemoveLoop(index) => (LOOP_CTL_REMOVE, index),
        Request::Freeze => (FIFREEZE, 0),
        Request::Thaw => (FITHAW, 0),
        Request::ClearLoop => (LOOP_CLR_FD, 0),
        Request::RereadLoopSize => (LOOP_SET_CAPACITY, 0),
        Request::SetReadAheadSectors(sectors) => (BLKRASET, sectors),
    };
    // SAFETY: none of these requests takes its argument for an address.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), code as _, c_ulong::from(number)) })
}

/// # Safety
/// The request must read or write no more than one `T`, and leave it valid.
unsafe fn ioctl_with<T>(file: &File, code: u32, value: &mut T) -> io::Result<()> {
    // SAFETY: the pointer is good for one `T`; the caller vouches for the rest.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), code as _, std::ptr::from_mut(value)) })
}

pub(crate) fn empty_loop_config() -> loop_config {
    // SAFETY: the structure holds only integers.
    unsafe { std::mem::zeroed() }
}

pub(crate) fn configure_loop(device: &File, mut config: loop_config) -> io::Result<()> {
    // SAFETY: this request reads one `loop_config`.
    unsafe { ioctl_with(device, LOOP_CONFIGURE, &mut config) }
}

pub(crate) fn loop_status(device: &File) -> io::Result<loop_info64> {
    let mut status = empty_loop_config().info;
    // SAFETY: this request writes one `loop_info64`.
    unsafe { ioctl_with(device, LOOP_GET_STATUS64, &mut status) }?;
    Ok(status)
}

pub(crate) fn set_loop_status(device: &File, mut status: loop_info64) -> io::Result<()> {
    // SAFETY: this request reads one `loop_info64`.
    unsafe { ioctl_with(device, LOOP_SET_STATUS64, &mut status) }
}

pub(crate) fn grow_ext4(root: &File, mut blocks: u64) -> io::Result<()> {
    // SAFETY: this request reads one `u64`.
    unsafe { ioctl_with(root, EXT4_IOC_RESIZE_FS, &mut blocks) }
}

pub(crate) fn set_read_only(device: &File, is_read_only: bool) -> io::Result<()> {
    // SAFETY: this request reads one `int`.
    unsafe { ioctl_with(device, BLKROSET, &mut c_int::from(is_read_only)) }
}

/// Stops all writes of an ext4 or XFS filesystem, even to its log. Both take the same request.
pub(crate) fn shut_down_filesystem(root: &File) -> io::Result<()> {
    const WITHOUT_LOG_FLUSH: u32 = 2;
    // SAFETY: this request reads one `u32`.
    unsafe { ioctl_with(root, opcode::read::<u32>(b'X', 125), &mut { WITHOUT_LOG_FLUSH }) }
}

/// `range` is an offset and a length.
pub(crate) fn discard(device: &File, mut range: [u64; 2]) -> io::Result<()> {
    // SAFETY: this request reads two `u64`.
    unsafe { ioctl_with(device, BLKDISCARD, &mut range) }
}

#[derive(Clone, Copy)]
pub(crate) enum MapperCommand {
    List = 2,
    Remove = 4,
    Status = 12,
    TargetVersion = 17,
}

/// This is the kernel's `dm_ioctl`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct MapperHeader {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    unused_counts: [u32; 2],
    flags: u32,
    unused_numbers: [u64; 2],
    name: [u8; 128],
    unused_uuid: [u8; 136],
}

impl MapperHeader {
    pub fn new(name: &str, flags: u32) -> io::Result<Self> {
        // SAFETY: the structure holds only integers.
        let mut header = Self { version: [4, 0, 0], flags, ..unsafe { std::mem::zeroed() } };
        let field = header.name.split_last_mut().and_then(|(_, rest)| rest.get_mut(..name.len()));
        field.ok_or(rustix::io::Errno::NAMETOOLONG)?.copy_from_slice(name.as_bytes());
        Ok(header)
    }
}

/// Returns the reply's flags and its data. The header and the data share `capacity` bytes.
pub(crate) fn mapper_ioctl(
    control: &File,
    command: MapperCommand,
    header: MapperHeader,
    capacity: u32,
) -> io::Result<(u32, Vec<u8>)> {
    let mut buffer = vec![0_u8; (capacity as usize).max(size_of::<MapperHeader>())];
    let start = buffer.as_mut_ptr().cast::<MapperHeader>();
    let code = opcode::read_write::<MapperHeader>(0xfd, command as u8);
    // SAFETY: the buffer holds a header, which is all integers, and the kernel writes no more
    // than the `data_size` bytes that it has.
    let answer = unsafe {
        start.write_unaligned(MapperHeader { data_size: capacity, ..header });
        checked(libc::ioctl(control.as_raw_fd(), code as _, start))?;
        start.read_unaligned()
    };
    let data = buffer.get(answer.data_start as usize..answer.data_size as usize);
    Ok((answer.flags, data.unwrap_or_default().to_vec()))
}

/// This is the kernel's `fsmap`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct MappedExtent {
    device: u32,
    pub flags: u32,
    pub start: u64,
    pub owner: u64,
    offset: u64,
    pub length: u64,
    unused: [u64; 3],
}

/// Returns the next few extents of the filesystem's device.
pub(crate) fn map_extents(root: &File, after: MappedExtent) -> io::Result<Vec<MappedExtent>> {
    const MAX: u32 = 256;
    /// This is the kernel's `fsmap_head`.
    #[repr(C)]
    #[derive(Default)]
    struct Head {
        unused_flags: [u32; 2],
        capacity: u32,
        count: u32,
        unused: [u64; 6],
        bounds: [MappedExtent; 2],
    }
    #[repr(C)]
    struct Map(Head, [MappedExtent; MAX as usize]);
    let mut end = MappedExtent { device: u32::MAX, flags: u32::MAX, ..MappedExtent::default() };
    (end.start, end.owner, end.offset) = (u64::MAX, u64::MAX, u64::MAX);
    let head = Head { capacity: MAX, bounds: [after, end], ..Head::default() };
    let mut map = Map(head, [MappedExtent::default(); _]);
    // SAFETY: this request reads the head, and writes it and at most `capacity` extents.
    unsafe { ioctl_with(root, opcode::read_write::<Head>(b'X', 59), &mut map) }?;
    Ok(map.1.into_iter().take(map.0.count as usize).collect())
}

/// This is the kernel's `xfs_fsop_geom_v1`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct XfsGeometry {
    pub block_bytes: u32,
    unused_sizes: [u32; 6],
    pub inode_percent: u32,
    pub data_blocks: u64,
    unused_rest: [u64; 9],
}

pub(crate) fn xfs_geometry(root: &File) -> io::Result<XfsGeometry> {
    let mut geometry = XfsGeometry::default();
    // SAFETY: the request's code holds the size of the structure, which is all integers.
    unsafe { ioctl_with(root, opcode::read::<XfsGeometry>(b'X', 100), &mut geometry) }?;
    Ok(geometry)
}

pub(crate) fn grow_xfs(root: &File, blocks: u64, inode_percent: u32) -> io::Result<()> {
    /// This is the kernel's `xfs_growfs_data`.
    #[repr(C)]
    struct Growth {
        blocks: u64,
        inode_percent: u32,
    }
    let mut growth = Growth { blocks, inode_percent };
    // SAFETY: this request reads one such structure.
    unsafe { ioctl_with(root, opcode::write::<Growth>(b'X', 110), &mut growth) }
}

pub(crate) fn set_mount_attributes(mount: BorrowedFd, attributes: &mount_attr) -> io::Result<()> {
    // SAFETY: the path is a C string, and the size is that of the structure passed.
    checked(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            std::ptr::from_ref(attributes),
            size_of::<mount_attr>(),
        )
    })
}

/// Runs `work` on a new thread, because it leaves its thread unfit for anything else.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn unshare(what: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound, and this leaves it shared.
    Ok(unsafe { rustix::thread::unshare_unsafe(what.difference(UnshareFlags::FILES)) }?)
}

pub(crate) fn in_new_network_namespace<T: Send>(
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    on_own_thread(|| unshare(UnshareFlags::NEWNET).and_then(|()| work()))
}

pub(crate) fn in_namespace<T: Send>(
    namespace: &File,
    kind: LinkNameSpaceType,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    on_own_thread(|| {
        // A thread that shares its root and working directory cannot change its mount namespace.
        if kind == LinkNameSpaceType::Mount {
            unshare(UnshareFlags::FS)?;
        }
        rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(kind))?;
        work()
    })
}

fn block_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: the first call fills the set that the second reads; both are valid requests.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}

/// Gives this thread a descriptor table of its own, with only the standard streams.
///
/// # Safety
/// From now on no descriptor may pass between this thread and another.
unsafe fn unshare_descriptors() -> io::Result<()> {
    // A signal's handler would write to a descriptor that this thread no longer has.
    block_signals();
    // SAFETY: this closes nothing for other threads; the caller vouches for the rest.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) })
}

/// Runs `work` with a descriptor table that no child process can inherit.
pub(crate) fn with_own_descriptors(
    path: &Path,
    work: fn(&Path) -> io::Result<Option<()>>,
) -> io::Result<Option<()>> {
    // SAFETY: no descriptor can pass in or out through `work`'s type.
    on_own_thread(|| unsafe { unshare_descriptors() }.and_then(|()| work(path)))
}

/// Gives freed memory back to the kernel. glibc would otherwise keep the buffers of a finished copy.
pub fn release_freed_memory() {
    // SAFETY: The call takes no pointer, and is safe beside other threads.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Makes all threads share two heaps. glibc would otherwise make eight for each processor, and keep
/// several mebibytes of a finished copy's buffers in each. Call it before any thread is started.
pub fn limit_heaps() {
    // SAFETY: The call takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}

/// Returns the time since the boot. It is the same in every process, and never jumps.
pub fn uptime() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: this call writes one `timespec`, and cannot fail for this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &raw mut time) };
    Duration::new(time.tv_sec.unsigned_abs(), time.tv_nsec.try_into().unwrap_or(0))
}

/// Makes `copy` share the blocks that `source` has in this range.
pub(crate) fn share_range(source: &File, copy: &File, offset: u64, length: u64) -> io::Result<()> {
    let mut range = linux_raw_sys::general::file_clone_range {
        src_fd: source.as_raw_fd().into(),
        src_offset: offset,
        src_length: length,
        dest_offset: offset,
    };
    // SAFETY: this request reads one `file_clone_range`.
    unsafe { ioctl_with(copy, linux_raw_sys::ioctl::FICLONERANGE, &mut range) }
}

/// Takes or drops an open file description lock, without waiting. `kind` is one such as `F_WRLCK`.
pub(crate) fn lock_byte(file: &File, byte: i64, kind: c_int) -> io::Result<()> {
    let lock = libc::flock {
        l_type: kind.try_into().map_err(io::Error::other)?,
        l_whence: 0,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: this command reads one `flock`.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) })
}

/// The kernel grants a write lease only on a file that nobody else has open.
pub(crate) fn is_only_opener(file: &File) -> bool {
    let control = |command: c_int, argument: c_int| {
        // SAFETY: the three commands below take a plain number.
        checked(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }).is_ok()
    };
    // A lease signals its holder when another opens the file, and SIGIO would be fatal.
    control(F_SETSIG.cast_signed(), libc::SIGURG)
        && control(libc::F_SETLEASE, libc::F_WRLCK)
        && control(libc::F_SETLEASE, libc::F_UNLCK)
}

/// This is the kernel's `fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct FileExtent {
    pub offset: u64,
    physical: u64,
    pub length: u64,
    reserved: [u64; 2],
    pub flags: u32,
    reserved_too: [u32; 3],
}

/// Returns the next few extents of a file, from `offset` on.
pub(crate) fn file_extents(file: &File, offset: u64) -> io::Result<Vec<FileExtent>> {
    const CAPACITY: u32 = 256;
    /// This is the kernel's `fiemap`.
    #[repr(C)]
    struct Query {
        range: [u64; 2],
        flags: u32,
        found: u32,
        capacity: u32,
        reserved: u32,
        extents: [FileExtent; CAPACITY as usize],
    }
    let extents = [FileExtent::default(); CAPACITY as usize];
    let mut query = Query {
        range: [offset, u64::MAX],
        flags: 0,
        found: 0,
        capacity: CAPACITY,
        reserved: 0,
        extents,
    };
    // SAFETY: this request writes the header, and at most `capacity` extents.
    unsafe { ioctl_with(file, linux_raw_sys::ioctl::FS_IOC_FIEMAP, &mut query) }?;
    Ok(query.extents.into_iter().take(query.found as usize).collect())
}
