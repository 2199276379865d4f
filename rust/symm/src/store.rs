//! Where ranks leave their info.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pinhold_ipc::fd_passing::{self, FdServer, Message, Offered};

use crate::error::{Error, Result};
use crate::wait::Wait;

/// A place that every rank can write and read. It may still have the info of an earlier use.
pub trait Store {
    /// Leaves this rank's info.
    fn set(&mut self, rank: usize, info: &str) -> Result<()>;
    /// A rank's info, if it has left any. It does not wait for that.
    fn get(&mut self, rank: usize, wait: &mut Wait) -> Result<Option<String>>;
    /// Hears that every rank has read this one's info.
    fn finish(&mut self) {}
}

/// A directory as a store. Only its identity is used, in some sockets' names, so no file
/// is ever made, and none can be left behind or be stale.
pub struct Directory {
    name: String,
    /// The message is dropped before its server.
    own: Option<(Offered, FdServer)>,
}

impl Directory {
    /// Makes the directory if there is none.
    pub fn new(path: &Path) -> Result<Self> {
        let found = fs::create_dir_all(path).and_then(|()| fs::metadata(path));
        let found = found.map_err(|error| {
            let path = path.display();
            Error::Invalid(format!("the store {path} cannot be a directory: {error}"))
        })?;
        let user = rustix::process::geteuid().as_raw();
        let name = format!("{user}/{}/{}", found.dev(), found.ino());
        Ok(Self { name, own: None })
    }
}

impl Store for Directory {
    fn set(&mut self, rank: usize, info: &str) -> Result<()> {
        let server = FdServer::open(&format!("{}/{rank}", self.name))?.ok_or_else(|| {
            Error::Team(format!(
                "another process is already rank {rank} in this directory: give each rank its own \
                 number, and each job its own directory"
            ))
        })?;
        let message = Message {
            text: info.into(),
            ..Message::default()
        };
        self.own = Some((server.offer(0, message), server));
        Ok(())
    }

    fn get(&mut self, rank: usize, wait: &mut Wait) -> Result<Option<String>> {
        let pause = || wait.pause("init", || format!("rank {rank}"));
        let message = fd_passing::fetch(&format!("{}/{rank}", self.name), 0, pause)?;
        Ok(message.map(|message| message.text))
    }

    fn finish(&mut self) {
        self.own = None;
    }
}
