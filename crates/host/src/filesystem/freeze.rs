//! This module freezes filesystems in a way that cannot leave them frozen.
//!
//! The kernel keeps a filesystem frozen after the process that froze it has gone. So a helper
//! process outside this container freezes it, and thaws it when it is told to, when this process
//! dies, or at a time limit.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use rustix::io::Errno;

use super::thaw_root;
use crate::mount::DetachedMount;
use crate::step::{step, unless};
use crate::sys::helpers::{self, Helper};
use crate::{HostError, Lock, container};

/// Runs `work` while all of these filesystems are frozen, and fails if any freeze ended before
/// `work` did. A freeze that somebody else began is used, and left for them to end. Each
/// filesystem's lock stays held until its thaw.
pub fn while_frozen<E: From<HostError>>(
    filesystems: &[(&DetachedMount, &Lock)],
    limit: Duration,
    work: impl FnOnce() -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let Some((&(mount, lock), others)) = filesystems.split_first() else { return work() };
    let root = mount.with_root("open the root of", File::try_clone)?;
    let begin = || Freeze::begin(&root, lock, limit);
    let freeze = step("freeze", mount.source(), begin)?;
    while_frozen(others, limit, work)?;
    let has_lasted = step("thaw", mount.source(), || match freeze {
        Some(freeze) => freeze.end(),
        None => Ok(begin()?.is_none()),
    })?;
    if has_lasted { Ok(()) } else { Err(HostError::FreezeEnded { limit }.into()) }
}

/// This guard thaws the filesystem when it is dropped.
struct Freeze<'a> {
    root: &'a File,
    helper: Helper,
    /// The helper has reported that it leaves nothing frozen.
    is_thawed: bool,
}

impl<'a> Freeze<'a> {
    /// Returns `None` if the filesystem is frozen already.
    fn begin(root: &'a File, lock: &Lock, limit: Duration) -> io::Result<Option<Self>> {
        let helper = helpers::start_freeze(root, &lock.for_child()?, limit)?;
        let mut freeze = Self { root, helper, is_thawed: false };
        container::move_out(freeze.helper.pid());
        freeze.helper.channel.write_all(&[0])?;
        let frozen = freeze.next_outcome()?;
        freeze.is_thawed = frozen.is_err();
        Ok(unless(&[Errno::BUSY], frozen)?.map(|()| freeze))
    }

    /// Returns whether the freeze lasted until now.
    fn end(mut self) -> io::Result<bool> {
        self.helper.channel.shutdown(Shutdown::Write)?;
        // The kernel answers EINVAL if somebody else has thawed the filesystem meanwhile.
        let has_lasted = unless(&[Errno::TIMEDOUT, Errno::INVAL], self.next_outcome()?)?.is_some();
        self.is_thawed = true;
        Ok(has_lasted)
    }

    fn next_outcome(&mut self) -> io::Result<io::Result<()>> {
        let mut byte = [0];
        let killed =
            |_| io::Error::other("the process that holds the freeze was killed; try again");
        self.helper.channel.read_exact(&mut byte).map_err(killed)?;
        Ok(if byte == [0] { Ok(()) } else { Err(io::Error::from_raw_os_error(byte[0].into())) })
    }
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        let _already_shut = self.helper.channel.shutdown(Shutdown::Write);
        self.helper.reap();
        if !self.is_thawed
            && let Err(error) = thaw_root(self.root)
        {
            tracing::error!(%error, "a filesystem may still be frozen");
        }
    }
}
