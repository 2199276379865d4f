//! Whether a process lives. A socket would not tell, because forked workers keep it open.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

/// A descriptor for others to watch this process by, if the kernel has them. A process sends its
/// own, because its number may mean another process there, or by then.
pub fn own_pidfd() -> Option<OwnedFd> {
    pidfd_open(getpid(), PidfdFlags::empty()).ok()
}

/// What is known of another process.
pub struct Liveness {
    pidfd: Option<OwnedFd>,
    is_dead: AtomicBool,
}

impl Liveness {
    /// From the process's [`own_pidfd`]. Without one, only deadlines notice a death.
    pub fn new(pidfd: Option<OwnedFd>) -> Self {
        let is_dead = false.into();
        Self { pidfd, is_dead }
    }

    /// As of the last [`poll`](Self::poll).
    #[inline]
    pub fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Acquire)
    }

    /// Asks the kernel. It never waits.
    pub fn poll(&self) {
        if self.pidfd.is_some() && !self.is_dead() {
            self.wait(Instant::now());
        }
    }

    /// Waits until the process is dead, or the deadline.
    pub fn wait(&self, deadline: Instant) {
        self.wait_for_input(None, Some(deadline));
    }

    /// The same, or until `file` can be read, which is what it returns.
    pub(crate) fn wait_for_input(&self, file: Option<&OwnedFd>, deadline: Option<Instant>) -> bool {
        let files = file.into_iter().chain(&self.pidfd);
        let mut watched = Vec::from_iter(files.map(|file| PollFd::new(file, PollFlags::IN)));
        let left = || Timespec::try_from(deadline?.saturating_duration_since(Instant::now())).ok();
        while poll(&mut watched, left().as_ref()) == Err(Errno::INTR) {}
        if self.pidfd.is_some() && watched[watched.len() - 1].revents().contains(PollFlags::IN) {
            self.is_dead.store(true, Ordering::Release);
        }
        file.is_some() && !watched[0].revents().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use rustix::process::Pid;

    use super::*;

    #[test]
    fn a_process_is_dead_once_a_poll_has_seen_it_exit() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).ok();
        let (has_pidfd, liveness) = (pidfd.is_some(), Liveness::new(pidfd));
        liveness.poll();
        child.wait().unwrap();
        assert!(!liveness.is_dead());
        liveness.poll();
        assert_eq!(liveness.is_dead(), has_pidfd);
    }
}
