//! `ring-writer write|read ADDRESS NAME FILE...` is the workload of the fault campaign.
//!
//! It reports what it finds in its rings, and then each record once that is synced. Times are in
//! milliseconds since 1970.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, UNIX_EPOCH};

use holdfast_test_support::ring::{self, Flaw, Position};

const PAUSE: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(1);

fn now() -> u128 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()
}

/// Succeeds once the test has stored the line.
fn report(address: SocketAddr, line: &str) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&address, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("{line}\n").as_bytes())?;
    stream.read_exact(&mut [0])
}

/// An earlier run may have ended between a write and its sync, so this syncs what it opens.
fn open_for_writing(path: &Path) -> io::Result<File> {
    let mut file =
        File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let missing = ring::BYTES.saturating_sub(file.seek(SeekFrom::End(0))?);
    file.write_all(&vec![0; missing.try_into().map_err(io::Error::other)?])?;
    file.sync_all()?;
    File::open(path.parent().unwrap_or(path))?.sync_all().map(|()| file)
}

fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [mode, address, name, paths @ ..] = &words[..] else {
        return Err("usage: ring-writer write|read ADDRESS NAME FILE...".into());
    };
    let (address, run) = (address.parse()?, fastrand::u64(1..));
    let rings = paths.iter().map(|path| open_for_writing(path.as_ref()));
    let rings = rings.collect::<io::Result<Vec<_>>>()?;
    let found = ring::examine(&rings);
    let line = match &found {
        Ok(found) => format!("{name} found {run} {} {} {}", now(), found.number, found.run),
        Err(Flaw::Torn(why)) => format!("{name} torn {why}"),
        Err(Flaw::Unreadable(error)) => return Err(error.to_string().into()),
    };
    while report(address, &line).is_err() {
        sleep(PAUSE);
    }
    let Some(found) = found.ok().filter(|_| mode == "write") else {
        loop {
            sleep(Duration::MAX);
        }
    };
    for number in found.number.saturating_add(1).. {
        rings.iter().try_for_each(|ring| Position { number, run }.write(ring))?;
        // A node that is cut off goes on writing.
        let _ = report(address, &format!("{name} wrote {run} {} {number}", now()));
        sleep(PAUSE);
    }
    Ok(())
}
