//! A listening socket that is private to its owner.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};

use super::ServeError;

/// `sun_path` has 108 bytes, and QEMU needs one for the terminator.
pub(super) const MAX_PATH: usize = 107;
/// Guests that may wait for their turn.
const BACKLOG: i32 = 8;
/// How long to wait after `accept` fails, as it does while the process is out of descriptors.
pub(super) const ACCEPT_RETRY: Duration = Duration::from_secs(1);

/// Stops listening, and removes its file, when it is dropped.
#[derive(Debug)]
pub(super) struct Socket {
    pub(super) listener: OwnedFd,
    pub(super) closed: Arc<AtomicBool>,
    path: PathBuf,
}

impl Socket {
    pub(super) fn listen(path: &Path) -> Result<Self, ServeError> {
        let length = path.as_os_str().len();
        if length > MAX_PATH {
            return Err(ServeError::PathTooLong(length));
        }
        let absolute = path::absolute(path)?;
        let address = SocketAddrUnix::new(path).map_err(io::Error::from)?;
        remove_if_stale(path, &address)?;
        let listener = bind_privately(&address)?;
        Ok(Self { listener, closed: Arc::default(), path: absolute })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Release);
        // Neither failure leaves anything to do: the next server replaces a stale socket.
        let _ = fs::remove_file(&self.path);
        // This ends a wait in `accept`.
        let _ = net::shutdown(&self.listener, Shutdown::Both);
    }
}

fn stream(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

fn bind_privately(address: &SocketAddrUnix) -> io::Result<OwnedFd> {
    let listener = stream(SocketFlags::empty())?;
    // Linux gives the file the socket's mode, so there is no moment at which others could connect.
    rustix::fs::fchmod(&listener, Mode::RUSR | Mode::WUSR)?;
    net::bind(&listener, address)?;
    net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

fn remove_if_stale(path: &Path, address: &SocketAddrUnix) -> Result<(), ServeError> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error.into()),
        Ok(file) if !file.file_type().is_socket() => return Err(ServeError::NotASocket),
        Ok(_) => {}
    }
    match net::connect(stream(SocketFlags::NONBLOCK)?, address) {
        Err(Errno::CONNREFUSED) => Ok(fs::remove_file(path)?),
        Ok(()) | Err(Errno::AGAIN) => Err(ServeError::InUse),
        Err(error) => Err(ServeError::Io(error.into())),
    }
}
