//! A worker does one job, and ends at once if its agent does.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use holdfast_engine::{Engine, Frame, Repositories, Result};
use holdfast_model::stored::manifest;
use holdfast_model::{Backup, BackupKind};

use super::protocol::{self, Job, Message, Task};
use crate::error::Error;
use crate::{Direct, Pruning};

pub fn serve(engine: &Engine, direct: &Direct) -> io::Result<()> {
    let job: Job = protocol::read(&mut io::stdin().lock())?;
    std::thread::spawn(|| {
        let _ended = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    // The standard output of Rust would search a volume's data for the ends of lines.
    let output = Output(File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let outcome = output.run(engine, direct, job).map_or_else(Message::from, |()| Message::Done);
    protocol::write(&mut &output.0, &outcome)
}

struct Output(File);

fn broken(error: io::Error) -> holdfast_engine::Error {
    Error::Worker(format!("cannot answer ({error})")).into()
}

impl Output {
    fn send(&self, message: &Message) -> Result<()> {
        protocol::write(&mut &self.0, message).map_err(broken)
    }

    fn send_backup(&self, backup: &Backup, is_new: bool) -> Result<()> {
        let manifest = manifest::encode(backup).map_err(Error::from)?;
        self.send(&Message::Backup {
            manifest: String::from_utf8_lossy(&manifest).into_owned(),
            is_new,
        })
    }

    fn run(
        &self,
        engine: &Engine,
        direct: &Direct,
        Job { repository: name, task }: Job,
    ) -> Result<()> {
        let repository = direct.open(&name, matches!(task, Task::Create(_)))?;
        self.send(&Message::Opened)?;
        match task {
            Task::Create(request) => {
                let progress = |done, total| drop(self.send(&Message::Progress(done, total)));
                let (backup, is_new) = direct.create(engine, &request, &progress)?;
                self.send_backup(&backup, is_new)?;
                if request.kind != BackupKind::Scheduled {
                    return Ok(());
                }
                match repository.thin_out(backup.id) {
                    Ok(0) => {}
                    Ok(_) => self.send(&Message::Deleted)?,
                    Err(error) => tracing::warn!(%error, "older backups stay until the next one"),
                }
                Ok(())
            }
            Task::List => {
                direct.list(&name)?.iter().try_for_each(|one| self.send_backup(one, false))
            }
            Task::Delete(id) => repository
                .delete(id)
                .map_err(Into::into)
                .and_then(|()| self.send(&Message::Deleted)),
            Task::Prune => direct.prune(&name, Pruning::Routine),
            Task::Read { member, offset } => repository
                .read(member, offset)?
                .frames
                .try_for_each(|frame| self.send_frame(frame?)),
        }
    }

    fn send_frame(&self, frame: Frame) -> Result<()> {
        match frame {
            Frame::Data { offset, bytes, checksum } => {
                self.send(&Message::Data { offset, length: bytes.len(), checksum })?;
                (&self.0).write_all(&bytes).map_err(broken)
            }
            Frame::Zero(range) => self.send(&Message::Zero(range)),
            Frame::Commit(end) => self.send(&Message::Commit(end)),
            Frame::Unchanged(_) | Frame::Round | Frame::Checkpoint(_) => Ok(()),
        }
    }
}
