//! Where ranks leave their cards.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::post::{self, Offered, Parcel, Post};
use crate::{Error, Result, Wait};

/// A place that every rank can write and read. It may still have the cards of an earlier use.
pub trait Store {
    /// Leaves this rank's card.
    fn set(&mut self, rank: usize, card: &str) -> Result<()>;
    /// A rank's card, if it has left one. It does not wait for that.
    fn get(&mut self, rank: usize, wait: &mut Wait) -> Result<Option<String>>;
    /// Hears that every rank has read this one's card.
    fn finish(&mut self) {}
}

/// A directory as a meeting place. It only lends its identity to some sockets' names, so no file
/// is ever made, and none can be left behind or be stale.
pub struct Directory {
    name: String,
    /// The parcel is dropped before its post.
    own: Option<(Offered, Post)>,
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
    fn set(&mut self, rank: usize, card: &str) -> Result<()> {
        let post = Post::open(&format!("{}/{rank}", self.name))?.ok_or_else(|| {
            Error::Team(format!(
                "another process is already rank {rank} in this directory: give each rank its own \
                 number, and each job its own directory"
            ))
        })?;
        let parcel = Parcel {
            text: card.into(),
            ..Parcel::default()
        };
        self.own = Some((post.offer(0, parcel), post));
        Ok(())
    }

    fn get(&mut self, rank: usize, wait: &mut Wait) -> Result<Option<String>> {
        let pause = || wait.pause("init", || format!("rank {rank}"));
        let parcel = post::fetch(&format!("{}/{rank}", self.name), 0, pause)?;
        Ok(parcel.map(|parcel| parcel.text))
    }

    fn finish(&mut self) {
        self.own = None;
    }
}
