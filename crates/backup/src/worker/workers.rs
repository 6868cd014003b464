//! This module is the agent's side of its workers.

use std::collections::HashMap;
use std::io::{self, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::Instant;

use holdfast_engine::{BackupFault, Engine, Frame, FrameStream, Progress, Repositories, Result};
use holdfast_model::stored::manifest;
use holdfast_model::{Backup, BackupRequest, VolumeId};
use parking_lot::{Condvar, Mutex};

use super::protocol::{self, Job, Message, Task};
use crate::error::Error;

/// This many workers may open a repository at once, this many may upload, and this many download.
const AT_ONCE: usize = 2;

type Process = Mutex<Child>;

#[derive(Debug, Default)]
pub struct Workers {
    names: Vec<String>,
    opening: Arc<Permits>,
    uploading: Arc<Permits>,
    downloading: Arc<Permits>,
    /// Each worker that makes a backup is listed with its volumes.
    creating: Mutex<Vec<(Vec<VolumeId>, Weak<Process>)>>,
    /// A backup was last deleted from each of these repositories at this time.
    pub(crate) deletions: Mutex<HashMap<String, Instant>>,
}

#[derive(Debug, Default)]
struct Permits(Mutex<usize>, Condvar);

struct Permit(Arc<Permits>);

impl Permits {
    fn wait(self: &Arc<Self>) -> Permit {
        let mut taken = self.0.lock();
        self.1.wait_while(&mut taken, |taken| *taken >= AT_ONCE);
        *taken = taken.saturating_add(1);
        Permit(Arc::clone(self))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut taken = self.0.0.lock();
        *taken = taken.saturating_sub(1);
        self.0.1.notify_one();
    }
}

struct Worker {
    process: Arc<Process>,
    output: BufReader<ChildStdout>,
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Waiting closes the worker's input, which ends it.
        let _reaped = self.process.lock().wait();
    }
}

impl Worker {
    fn spawn(job: &Job) -> io::Result<Self> {
        let mut child = Command::new("/proc/self/exe")
            .arg0("holdfast")
            .args(std::env::args_os().skip(1))
            .arg(format!("--{}", super::FLAG))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let worker = Self { process: Arc::new(Mutex::new(child)), output };
        protocol::write(
            worker.process.lock().stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?,
            job,
        )?;
        Ok(worker)
    }

    fn ended(&self) -> holdfast_engine::Error {
        let mut process = self.process.lock();
        if process.stdin.is_none() {
            return BackupFault::Busy.error("the volume was moved or deleted during the backup");
        }
        let status =
            process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        Error::Worker(format!("has ended ({status}), perhaps for lack of memory")).into()
    }

    /// Returns `None` once the job is done.
    fn next(&mut self) -> Result<Option<Message>> {
        match protocol::read(&mut self.output).map_err(|_| self.ended())? {
            Message::Failed(fault, why) => Err(fault.error(why)),
            Message::Done => Ok(None),
            message => Ok(Some(message)),
        }
    }

    fn next_frame(&mut self) -> Result<Option<Frame>> {
        Ok(match self.next()? {
            Some(Message::Data { offset, length, checksum }) => {
                let mut bytes = vec![0; length];
                self.output.read_exact(&mut bytes).map_err(|_| self.ended())?;
                Some(Frame::Data { offset, bytes: bytes.into(), checksum })
            }
            Some(Message::Zero(range)) => Some(Frame::Zero(range)),
            Some(Message::Commit(end)) => Some(Frame::Commit(end)),
            _ => None,
        })
    }
}

impl Workers {
    pub fn new(names: Vec<String>) -> Self {
        Self { names, ..Self::default() }
    }

    fn start(&self, repository: &str, task: Task) -> Result<Worker> {
        let (_permit, job) = (self.opening.wait(), Job { repository: repository.to_owned(), task });
        let failed = |error| Error::Worker(format!("cannot start ({error})"));
        let mut worker = Worker::spawn(&job).map_err(failed)?;
        worker.next().map(|_opened| worker)
    }

    /// Returns the backups that the worker names, each with whether it is new.
    fn finish(
        &self,
        repository: &str,
        mut worker: Worker,
        progress: Progress,
    ) -> Result<Vec<(Backup, bool)>> {
        let mut backups = Vec::new();
        while let Some(message) = worker.next()? {
            match message {
                Message::Progress(done, total) => progress(done, total),
                Message::Backup { manifest, is_new } => {
                    let backup =
                        manifest::decode(repository, manifest.as_bytes()).map_err(Error::from)?;
                    backups.push((backup, is_new));
                }
                Message::Deleted => {
                    _ = self.deletions.lock().insert(repository.to_owned(), Instant::now())
                }
                _ => {}
            }
        }
        Ok(backups)
    }

    fn run(&self, repository: &str, task: Task) -> Result<Vec<(Backup, bool)>> {
        self.finish(repository, self.start(repository, task)?, &|_, _| {})
    }

    pub(crate) fn prune(&self, repository: &str) -> Result<()> {
        self.run(repository, Task::Prune).map(drop)
    }
}

impl Repositories for Workers {
    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn create(
        &self,
        _: &Engine,
        request: &BackupRequest,
        progress: Progress,
    ) -> Result<(Backup, bool)> {
        let _permit = self.uploading.wait();
        let worker = self.start(&request.repository, Task::Create(request.clone()))?;
        let mut creating = self.creating.lock();
        creating.retain(|(_, process)| process.strong_count() > 0);
        creating.push((request.volumes.clone(), Arc::downgrade(&worker.process)));
        drop(creating);
        let made = self.finish(&request.repository, worker, progress)?.pop();
        Ok(made.ok_or(Error::Incomplete)?)
    }

    fn list(&self, repository: &str) -> Result<Vec<Backup>> {
        Ok(self.run(repository, Task::List)?.into_iter().map(|(backup, _)| backup).collect())
    }

    fn delete(&self, backup: &Backup) -> Result<()> {
        self.run(&backup.repository, Task::Delete(backup.id)).map(drop)
    }

    fn read(&self, repository: &str, member: VolumeId, offset: u64) -> Result<FrameStream> {
        let permit = self.downloading.wait();
        let mut reading = Some((self.start(repository, Task::Read { member, offset })?, permit));
        let frames = std::iter::from_fn(move || {
            let frame = reading.as_mut()?.0.next_frame().transpose();
            reading.take_if(|_| !matches!(frame, Some(Ok(_))));
            frame
        });
        Ok(FrameStream { frames: Box::new(frames), cancellation: Default::default() })
    }

    fn interrupt(&self, volume: VolumeId) {
        let creating = self.creating.lock();
        let own = creating.iter().filter(|(volumes, _)| volumes.contains(&volume));
        for process in own.filter_map(|(_, process)| process.upgrade()) {
            // A lock that is held means that the worker has ended, and is being waited for.
            if let Some(mut process) = process.try_lock() {
                process.stdin = None;
            }
        }
    }
}
