//! Whether a process lives. A socket would not tell, because forked workers keep it open.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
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
        let Some(pidfd) = self.pidfd.as_ref().filter(|_| !self.is_dead()) else {
            return;
        };
        let mut watched = [PollFd::new(pidfd, PollFlags::IN)];
        let _ = poll(&mut watched, Some(&Timespec::default()));
        if watched[0].revents().contains(PollFlags::IN) {
            self.is_dead.store(true, Ordering::Release);
        }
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
