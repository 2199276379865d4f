//! Handing descriptors to other processes of the same user.
//!
//! A post is a socket with an abstract name, so it is in no file system and goes with its process.
//! Anyone can connect to such a name or take one, so each side checks the other's user first.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pinhold_core::lock;
use pinhold_os::sync::Mutex;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use rustix::process::{Uid, geteuid};

use crate::error::Doing;
use crate::{Error, Result};

const MOST_FILES: usize = 2;
const MOST_BYTES: usize = 1024;
/// The first byte of every answer that has a parcel.
const FOUND: u8 = 1;
/// How long a caller that has connected may take to ask. One that is dropped asks again.
const PATIENCE: Duration = Duration::from_millis(200);

/// What a post hands over.
#[derive(Default)]
pub(crate) struct Parcel {
    pub text: String,
    pub files: Vec<OwnedFd>,
}

struct Desk {
    listener: OwnedFd,
    user: Uid,
    shelf: Mutex<Vec<(u64, Arc<Parcel>)>>,
}

/// Serves parcels on a thread of its own.
pub(crate) struct Post {
    desk: Arc<Desk>,
    clerk: Option<JoinHandle<()>>,
}

/// Keeps a parcel on offer.
pub(crate) struct Offered(Arc<Desk>, Arc<Parcel>);

fn open_socket(flags: SocketFlags) -> Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    net::socket_with(family, kind, flags | SocketFlags::CLOEXEC, None).doing("opening a socket")
}

fn address(name: &str) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("pinhold/{name}").as_bytes()).doing("naming a socket")
}

fn is_of(user: Uid, socket: &OwnedFd) -> bool {
    sockopt::socket_peercred(socket).is_ok_and(|other| other.uid == user)
}

impl Post {
    /// `None` if the name is taken.
    pub fn open(name: &str) -> Result<Option<Self>> {
        Self::open_for(geteuid(), name)
    }

    fn open_for(user: Uid, name: &str) -> Result<Option<Self>> {
        let listener = open_socket(SocketFlags::empty())?;
        match net::bind(&listener, &address(name)?) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            bound => bound.doing("binding a socket")?,
        }
        net::listen(&listener, 128).doing("listening on a socket")?;
        let desk = Arc::new(Desk {
            listener,
            user,
            shelf: Mutex::default(),
        });
        let (its_desk, builder) = (desk.clone(), thread::Builder::new());
        let clerk = (builder.name("pinhold-post".into())).spawn(move || its_desk.serve());
        let clerk = Some(clerk.doing("starting a thread")?);
        Ok(Some(Self { desk, clerk }))
    }

    pub fn offer(&self, key: u64, parcel: Parcel) -> Offered {
        let parcel = Arc::new(parcel);
        lock(&self.desk.shelf).push((key, parcel.clone()));
        Offered(self.desk.clone(), parcel)
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        // This wakes the clerk, and makes a forked child's copy of the socket refuse callers too.
        let is_shut = net::shutdown(&self.desk.listener, Shutdown::Both).is_ok();
        if let Some(clerk) = self.clerk.take().filter(|_| is_shut) {
            let _ = clerk.join();
        }
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        lock(&self.0.shelf).retain(|(_, parcel)| !Arc::ptr_eq(parcel, &self.1));
    }
}

impl Desk {
    fn serve(&self) {
        loop {
            match net::accept_with(&self.listener, SocketFlags::CLOEXEC) {
                Ok(caller) if is_of(self.user, &caller) => _ = self.answer(&caller),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::INVAL) => return,
                // Descriptors or memory are short. The caller has a deadline.
                Err(_) => thread::sleep(PATIENCE / 10),
            }
        }
    }

    fn answer(&self, caller: &OwnedFd) -> Option<()> {
        sockopt::set_socket_timeout(caller, Timeout::Recv, Some(PATIENCE)).ok()?;
        let mut key = [0; 8];
        let (_, len) = net::recv(caller, &mut key, RecvFlags::TRUNC).ok()?;
        let is_asked = |&&(other, _): &&(u64, _)| len == key.len() && other.to_ne_bytes() == key;
        let parcel = lock(&self.shelf).iter().find(is_asked)?.1.clone();

        let files: Vec<_> = parcel.files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let parts = [&[FOUND], parcel.text.as_bytes()].map(IoSlice::new);
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(caller, &parts, &mut control, flags).ok()?;
        Some(())
    }
}

/// Asks the post of this name for a parcel, and calls `pause` while it has not answered. `None` if
/// there is no such post or parcel now.
pub(crate) fn fetch(
    name: &str,
    key: u64,
    pause: impl FnMut() -> Result<()>,
) -> Result<Option<Parcel>> {
    fetch_from(geteuid(), name, key, pause)
}

fn fetch_from(
    user: Uid,
    name: &str,
    key: u64,
    mut pause: impl FnMut() -> Result<()>,
) -> Result<Option<Parcel>> {
    let socket = open_socket(SocketFlags::NONBLOCK)?;
    match net::connect(&socket, &address(name)?) {
        Err(Errno::CONNREFUSED | Errno::AGAIN) => return Ok(None),
        connected => connected.doing("connecting to another rank")?,
    }
    if !is_of(user, &socket) {
        return Err(Error::Team(
            "another rank is a process of another user, and memory is shared only within one \
             user: run every rank as the same user"
                .into(),
        ));
    }
    if net::send(&socket, &key.to_ne_bytes(), SendFlags::NOSIGNAL).is_err() {
        return Ok(None);
    }
    let mut bytes = [0; MOST_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = loop {
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        match net::recvmsg(&socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(received) => break received,
            Err(Errno::AGAIN | Errno::INTR) => pause()?,
            Err(_) => return Ok(None),
        }
    };
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE).doing("receiving another rank's descriptors");
    }
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    match &bytes[..received.bytes] {
        [] => Ok(None),
        [FOUND, text @ ..] if !received.flags.contains(ReturnFlags::TRUNC) => {
            let text = String::from_utf8_lossy(text).into_owned();
            Ok(Some(Parcel { text, files }))
        }
        _ => Err(Error::Team(
            "another rank sent a malformed message: run the same pinhold on every rank".into(),
        )),
    }
}

#[cfg(test)]
mod tests {
    use pinhold_os::PageFile;

    use super::*;
    use crate::card::random;

    fn post_for(user: Uid, text: &str) -> (String, Post, Offered) {
        let name = format!("test/{}", random().unwrap());
        let post = Post::open_for(user, &name).unwrap().unwrap();
        let parcel = Parcel {
            text: text.into(),
            files: vec![PageFile::new().unwrap().share().unwrap()],
        };
        let offered = post.offer(7, parcel);
        (name, post, offered)
    }

    fn ask(name: &str, key: u64) -> Result<Option<Parcel>> {
        fetch(name, key, || Ok(()))
    }

    #[test]
    fn a_parcel_is_handed_over_only_while_it_is_offered() {
        let (name, post, offered) = post_for(geteuid(), "text");
        let parcel = ask(&name, 7).unwrap().unwrap();
        assert_eq!((&*parcel.text, parcel.files.len()), ("text", 1));
        assert!(ask(&name, 8).unwrap().is_none());
        assert!(Post::open(&name).unwrap().is_none());
        drop(offered);
        assert!(ask(&name, 7).unwrap().is_none());
        drop(post);
        assert!(Post::open(&name).unwrap().is_some());
    }

    #[test]
    fn neither_side_deals_with_another_user() {
        let stranger = Uid::from_raw(geteuid().as_raw() + 1);
        let (name, _post, _offered) = post_for(stranger, "");
        assert!(ask(&name, 7).unwrap().is_none());

        let (name, _post, _offered) = post_for(geteuid(), "");
        let refused = fetch_from(stranger, &name, 7, || Ok(())).err().unwrap();
        assert!(refused.to_string().contains("another user"));
    }

    #[test]
    fn an_answer_that_is_too_long_is_refused() {
        let (name, _post, _offered) = post_for(geteuid(), &"x".repeat(MOST_BYTES));
        let refused = ask(&name, 7).err().unwrap();
        assert!(refused.to_string().contains("malformed"));
    }

    #[test]
    fn a_post_survives_random_requests() {
        let (name, _post, _offered) = post_for(geteuid(), "text");
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut request = 7u64.to_ne_bytes().to_vec();
            request.resize_with(rng.usize(..20), || rng.u8(..));
            let caller = open_socket(SocketFlags::empty()).unwrap();
            net::connect(&caller, &address(&name).unwrap()).unwrap();
            net::send(&caller, &request, SendFlags::NOSIGNAL).unwrap();
            let answer = net::recv(&caller, &mut [0; 64], RecvFlags::empty());
            assert_eq!(answer.is_ok_and(|(_, len)| len > 0), request.len() == 8);
        }
    }

    #[test]
    fn a_random_answer_is_a_parcel_only_if_it_is_well_formed() {
        let name = format!("test/{}", random().unwrap());
        let listener = open_socket(SocketFlags::empty()).unwrap();
        net::bind(&listener, &address(&name).unwrap()).unwrap();
        net::listen(&listener, 1).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut answer = vec![rng.u8(..3)];
            answer.resize_with(rng.usize(1..2 * MOST_BYTES), || rng.u8(..));
            let mut callers = Vec::new();
            let fetched = fetch(&name, 7, || {
                callers.push(net::accept(&listener).unwrap());
                net::send(&callers[0], &answer, SendFlags::NOSIGNAL).unwrap();
                Ok(())
            });
            match fetched {
                Ok(parcel) => {
                    assert!(answer[0] == FOUND && answer.len() <= MOST_BYTES);
                    assert!(parcel.unwrap().files.is_empty());
                }
                Err(error) => assert!(error.to_string().contains("malformed")),
            }
        }
    }
}
