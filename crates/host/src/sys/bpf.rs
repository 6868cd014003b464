//! This module wraps the few commands of `bpf(2)` that tracking needs.

use std::ffi::{CStr, CString, c_int};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};

use super::checked;
use crate::step::unless;

#[derive(Clone, Copy)]
enum Command {
    CreateMap = 0,
    Lookup = 1,
    Update = 2,
    Delete = 3,
    NextKey = 4,
    LoadProgram = 5,
    Pin = 6,
    OpenPinned = 7,
    OpenMapById = 14,
    Describe = 15,
    AttachToTracepoint = 17,
}

/// # Safety
/// `attributes` must be the command's part of `bpf_attr`, with no padding, and each address in it
/// must be good for what the command reads or writes there.
unsafe fn call<T>(command: Command, mut attributes: T) -> io::Result<c_int> {
    // SAFETY: the pointer is good for one `T`; the caller vouches for the rest.
    let status = unsafe {
        libc::syscall(libc::SYS_bpf, command as c_int, &raw mut attributes, size_of::<T>())
    };
    checked(status).and_then(|()| status.try_into().map_err(io::Error::other))
}

/// # Safety
/// As for [`call`], and the command must return a new descriptor.
unsafe fn open<T>(command: Command, attributes: T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the call, and nothing else owns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(call(command, attributes)?) })
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

pub(crate) fn number(descriptor: &OwnedFd) -> u32 {
    descriptor.as_raw_fd().unsigned_abs()
}

/// `bpftool` shows this name for each of Holdfast's programs and maps.
const NAME: [u8; 16] = *b"holdfast\0\0\0\0\0\0\0\0";

/// These fields begin both the request for a map and its description.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
struct Shape {
    key_bytes: u32,
    value_bytes: u32,
    entries: u32,
    flags: u32,
}

fn create_map(kind: u32, shape: Shape, inner: u32) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attributes(u32, Shape, [u32; 2], [u8; 16]);
    // SAFETY: the attributes hold no address.
    unsafe { open(Command::CreateMap, Attributes(kind, shape, [inner, 0], NAME)) }
}

/// Returns the map's number of entries, and fails if it differs from `expected` in anything else.
fn entries_of(map: &OwnedFd, kind: u32, expected: Shape) -> io::Result<u32> {
    #[repr(C)]
    #[derive(Default)]
    struct Description(u32, u32, Shape);
    #[repr(C)]
    struct Attributes(u32, u32, u64);
    let mut found = Description::default();
    let bytes = size_of::<Description>().try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel writes at most `bytes`, and a description is all integers.
    unsafe { call(Command::Describe, Attributes(number(map), bytes, address(&raw mut found))) }?;
    if found.0 != kind || (Shape { entries: expected.entries, ..found.2 }) != expected {
        return Err(io::Error::other("this is not a map that Holdfast has made"));
    }
    Ok(found.2.entries)
}

/// An array is a map of words that this process and a program change at the same time.
pub(crate) struct Array<const WORDS: usize> {
    map: OwnedFd,
    entries: NonNull<[[AtomicU64; WORDS]]>,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics.
unsafe impl<const WORDS: usize> Send for Array<WORDS> {}

impl<const WORDS: usize> Array<WORDS> {
    const KIND: u32 = 2;

    fn shape(entries: u32) -> io::Result<Shape> {
        const CAN_BE_MAPPED: u32 = 1 << 10;
        const MAY_DIFFER_IN_LENGTH: u32 = 1 << 12;
        let value_bytes = size_of::<[u64; WORDS]>().try_into().map_err(io::Error::other)?;
        Ok(Shape {
            key_bytes: 4,
            value_bytes,
            entries,
            flags: CAN_BE_MAPPED | MAY_DIFFER_IN_LENGTH,
        })
    }

    pub fn new(entries: u32) -> io::Result<Self> {
        Self::of(create_map(Self::KIND, Self::shape(entries)?, 0)?)
    }

    fn of(map: OwnedFd) -> io::Result<Self> {
        let count = entries_of(&map, Self::KIND, Self::shape(0)?)? as usize;
        let bytes = count.checked_mul(size_of::<[u64; WORDS]>()).ok_or(Errno::OVERFLOW)?;
        let (access, anywhere) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
        // SAFETY: the kernel chooses an address that nothing else uses.
        let start = unsafe { rustix::mm::mmap(anywhere, bytes, access, MapFlags::SHARED, &map, 0) };
        let start = NonNull::new(start?.cast()).ok_or(Errno::FAULT)?;
        Ok(Self { map, entries: NonNull::slice_from_raw_parts(start, count) })
    }

    pub fn entries(&self) -> &[[AtomicU64; WORDS]] {
        // SAFETY: the mapping has this many entries, is aligned to a page, and lasts until the drop.
        unsafe { self.entries.as_ref() }
    }
}

impl<const WORDS: usize> Drop for Array<WORDS> {
    fn drop(&mut self) {
        let bytes = size_of_val(self.entries());
        // SAFETY: every reference into the mapping has borrowed this value.
        let _stays_mapped = unsafe { rustix::mm::munmap(self.entries.as_ptr().cast(), bytes) };
    }
}

pub(crate) type Key = [u32; 2];

/// A table is a map from keys to arrays.
pub(crate) struct Table<const WORDS: usize>(OwnedFd);

impl<const WORDS: usize> Table<WORDS> {
    const KIND: u32 = 13;
    const SHAPE: Shape = Shape { key_bytes: 8, value_bytes: 4, entries: 0, flags: 0 };

    pub fn new(entries: u32) -> io::Result<Self> {
        let (sample, shape) = (Array::<WORDS>::new(1)?, Shape { entries, ..Self::SHAPE });
        create_map(Self::KIND, shape, number(&sample.map)).map(Self)
    }

    pub fn of(map: OwnedFd) -> io::Result<Self> {
        entries_of(&map, Self::KIND, Self::SHAPE).map(|_| Self(map))
    }

    pub fn descriptor(&self) -> &OwnedFd {
        &self.0
    }

    /// # Safety
    /// `value` must be good for what the command reads or writes there.
    unsafe fn with_key(&self, command: Command, key: Option<&Key>, value: u64) -> io::Result<bool> {
        #[repr(C)]
        struct Attributes([u32; 2], u64, u64);
        let attributes = Attributes([number(&self.0), 0], key.map_or(0, |key| address(key)), value);
        // SAFETY: the table's keys have the size of a `Key`; the caller vouches for the value.
        Ok(unless(&[Errno::NOENT], unsafe { call(command, attributes) })?.is_some())
    }

    pub fn get(&self, key: Key) -> io::Result<Option<Array<WORDS>>> {
        let mut id = 0_u32;
        // SAFETY: this command writes one `u32`.
        if !unsafe { self.with_key(Command::Lookup, Some(&key), address(&raw mut id)) }? {
            return Ok(None);
        }
        unless(&[Errno::NOENT], open_map(id))?.map(Array::of).transpose()
    }

    /// When this returns, no program still uses the array that the key had before.
    pub fn insert(&self, key: Key, array: &Array<WORDS>) -> io::Result<()> {
        let map = number(&array.map);
        // SAFETY: this command reads one `u32`.
        unsafe { self.with_key(Command::Update, Some(&key), address(&raw const map)) }.map(drop)
    }

    pub fn remove(&self, key: Key) -> io::Result<()> {
        // SAFETY: this command takes no value.
        unsafe { self.with_key(Command::Delete, Some(&key), 0) }.map(drop)
    }

    pub fn keys(&self) -> io::Result<Vec<Key>> {
        let (mut keys, mut next) = (Vec::new(), Key::default());
        // SAFETY: this command writes one key.
        while unsafe { self.with_key(Command::NextKey, keys.last(), address(&raw mut next)) }? {
            keys.push(next);
        }
        Ok(keys)
    }
}

pub(crate) fn open_map(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attribute is no address.
    unsafe { open(Command::OpenMapById, id) }
}

/// This is the kernel's `bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Instruction {
    pub code: u8,
    pub registers: u8,
    pub offset: i16,
    pub constant: i32,
}

/// Runs a program at the tracepoint that has this BTF id, for as long as the returned link is open
/// or pinned.
pub(crate) fn attach(code: &[Instruction], tracepoint: u32, licence: &CStr) -> io::Result<OwnedFd> {
    const TRACING: u32 = 26;
    const RAW_TRACEPOINT: u32 = 23;
    #[repr(C)]
    #[derive(Default)]
    struct Program {
        kind: u32,
        length: u32,
        code: u64,
        licence: u64,
        unused_log_and_flags: [u32; 6],
        name: [u8; 16],
        unused_interface: u32,
        attach_kind: u32,
        unused_debug_information: [u32; 9],
        tracepoint: u32,
    }
    #[repr(C)]
    struct Link(u64, [u32; 2]);
    let attributes = Program {
        kind: TRACING,
        length: code.len().try_into().map_err(io::Error::other)?,
        code: address(code.as_ptr()),
        licence: address(licence.as_ptr()),
        name: NAME,
        attach_kind: RAW_TRACEPOINT,
        tracepoint,
        ..Program::default()
    };
    // SAFETY: the kernel reads `length` instructions and a C string. A link has no address.
    unsafe {
        let program = open(Command::LoadProgram, attributes)?;
        open(Command::AttachToTracepoint, Link(0, [number(&program), 0]))
    }
}

#[repr(C)]
struct PinAttributes(u64, [u32; 2]);

pub(crate) fn pin(object: &OwnedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let attributes = PinAttributes(address(path.as_ptr()), [number(object), 0]);
    // SAFETY: this command reads a C string.
    unsafe { call(Command::Pin, attributes) }.map(drop)
}

pub(crate) fn open_pinned(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: this command reads a C string.
    unsafe { open(Command::OpenPinned, PinAttributes(address(path.as_ptr()), [0, 0])) }
}
