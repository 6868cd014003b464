//! This module makes Unix sockets that only their owner can reach.

use std::fs;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::Result;
use crate::step::{step, unless};

/// Returns whether a socket could not be made because the kernel lacks its address family.
pub fn lacks_family(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::AFNOSUPPORT)
}

/// Returns a non-blocking listener at `path`. It replaces a dead socket there, but nothing else.
pub fn listen_privately(path: &Path) -> Result<UnixListener> {
    step("listen at", path, || {
        let address = SocketAddrUnix::new(path)
            .map_err(|_| io::Error::other("a socket's path has at most 107 bytes; shorten it"))?;
        if let Some(existing) = unless(&[Errno::NOENT], fs::symlink_metadata(path))? {
            if !existing.file_type().is_socket() {
                return Err(io::Error::other("something that is not a socket is there; move it"));
            }
            if unless(&[Errno::CONNREFUSED], UnixStream::connect(path))?.is_some() {
                return Err(io::Error::other("another process is serving there; stop it first"));
            }
            fs::remove_file(path)?;
        }
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // The file takes its mode from the socket, so it is never open to others.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(&socket, &address)?;
        rustix::net::listen(&socket, 1024)?;
        Ok(socket.into())
    })
}
