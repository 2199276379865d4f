//! Handing descriptors to other processes of the same user.
//!
//! An fd server is a socket with an abstract name, so it is in no file system and goes with its
//! process. Anyone can connect to such a name or take one, so each side checks the other's user
//! first.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pinhold_os::sync::{Mutex, lock};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use rustix::process::{Uid, geteuid};

use crate::error::{Doing, Error, Result};

const MOST_FILES: usize = 2;
const MOST_BYTES: usize = 1024;
/// The first byte of every answer that has a message.
const FOUND: u8 = 1;
/// How long a caller that has connected may take to ask. One that is dropped asks again.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(200);

/// What a server hands over.
#[derive(Default)]
pub struct Message {
    /// Less than 1 KiB.
    pub text: String,
    /// At most two.
    pub files: Vec<OwnedFd>,
}

impl From<Vec<OwnedFd>> for Message {
    fn from(files: Vec<OwnedFd>) -> Self {
        let text = String::new();
        Self { text, files }
    }
}

struct Listener {
    socket: OwnedFd,
    user: Uid,
    offers: Mutex<Vec<(u64, Arc<Message>)>>,
    /// With no descriptor left, `accept` fails before it sees that the socket is shut.
    is_shut: AtomicBool,
}

/// Serves messages on a thread of its own.
pub struct FdServer {
    listener: Arc<Listener>,
    thread: Option<JoinHandle<()>>,
}

/// Keeps a message on offer.
pub struct Offered(Arc<Listener>, Arc<Message>);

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

impl FdServer {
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
        let listener = Arc::new(Listener {
            socket: listener,
            user,
            offers: Mutex::default(),
            is_shut: false.into(),
        });
        let (served, builder) = (listener.clone(), thread::Builder::new());
        let thread = (builder.name("pinhold-fds".into())).spawn(move || served.serve());
        let thread = Some(thread.doing("starting a thread")?);
        Ok(Some(Self { listener, thread }))
    }

    /// Answers each [`fetch`] of `key` with the message.
    pub fn offer(&self, key: u64, message: Message) -> Offered {
        let message = Arc::new(message);
        lock(&self.listener.offers).push((key, message.clone()));
        Offered(self.listener.clone(), message)
    }
}

impl Drop for FdServer {
    fn drop(&mut self) {
        self.listener.is_shut.store(true, SeqCst);
        // This wakes the thread, and makes a forked child's copy of the socket refuse callers too.
        let is_shut = net::shutdown(&self.listener.socket, Shutdown::Both).is_ok();
        if let Some(thread) = self.thread.take().filter(|_| is_shut) {
            let _ = thread.join();
        }
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        lock(&self.0.offers).retain(|(_, message)| !Arc::ptr_eq(message, &self.1));
    }
}

impl Listener {
    fn serve(&self) {
        while !self.is_shut.load(SeqCst) {
            match net::accept_with(&self.socket, SocketFlags::CLOEXEC) {
                Ok(caller) if is_of(self.user, &caller) => _ = self.answer(&caller),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::INVAL) => return,
                // Descriptors or memory are short. The caller has a deadline.
                Err(_) => thread::sleep(REQUEST_TIMEOUT / 10),
            }
        }
    }

    fn answer(&self, caller: &OwnedFd) -> Option<()> {
        sockopt::set_socket_timeout(caller, Timeout::Recv, Some(REQUEST_TIMEOUT)).ok()?;
        let mut key = [0; 8];
        let (_, len) = net::recv(caller, &mut key, RecvFlags::TRUNC).ok()?;
        let is_asked = |&&(other, _): &&(u64, _)| len == key.len() && other.to_ne_bytes() == key;
        let message = lock(&self.offers).iter().find(is_asked)?.1.clone();

        let files: Vec<_> = message.files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let parts = [&[FOUND], message.text.as_bytes()].map(IoSlice::new);
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(caller, &parts, &mut control, flags).ok()?;
        Some(())
    }
}

/// Asks the server of this name for a message, and calls `pause` while it has not answered. `None`
/// if there is no such server or message now.
pub fn fetch<E: From<Error>>(
    name: &str,
    key: u64,
    pause: impl FnMut() -> Result<(), E>,
) -> Result<Option<Message>, E> {
    fetch_from(geteuid(), name, key, pause)
}

fn fetch_from<E: From<Error>>(
    user: Uid,
    name: &str,
    key: u64,
    mut pause: impl FnMut() -> Result<(), E>,
) -> Result<Option<Message>, E> {
    let socket = open_socket(SocketFlags::NONBLOCK)?;
    match net::connect(&socket, &address(name)?) {
        Err(Errno::CONNREFUSED | Errno::AGAIN) => return Ok(None),
        connected => connected.doing("connecting to another process")?,
    }
    if !is_of(user, &socket) {
        return Err(Error::OtherUser.into());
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
        Err(Errno::MFILE).doing("receiving another process's descriptors")?;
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
            Ok(Some(Message { text, files }))
        }
        _ => Err(Error::Malformed.into()),
    }
}

#[cfg(test)]
mod tests {
    use pinhold_os::PageFile;

    use super::*;

    fn server_for(user: Uid, text: &str) -> (String, FdServer, Offered) {
        let name = format!("test/{}", fastrand::u64(..));
        let server = FdServer::open_for(user, &name).unwrap().unwrap();
        let message = Message {
            text: text.into(),
            files: vec![PageFile::new().unwrap().share().unwrap()],
        };
        let offered = server.offer(7, message);
        (name, server, offered)
    }

    fn ask(name: &str, key: u64) -> Result<Option<Message>> {
        fetch(name, key, || Ok(()))
    }

    #[test]
    fn a_message_is_handed_over_only_while_it_is_offered() {
        let (name, server, offered) = server_for(geteuid(), "text");
        let message = ask(&name, 7).unwrap().unwrap();
        assert_eq!((&*message.text, message.files.len()), ("text", 1));
        assert!(ask(&name, 8).unwrap().is_none());
        assert!(FdServer::open(&name).unwrap().is_none());
        drop(offered);
        assert!(ask(&name, 7).unwrap().is_none());
        drop(server);
        assert!(FdServer::open(&name).unwrap().is_some());
    }

    #[test]
    fn neither_side_deals_with_another_user() {
        let stranger = Uid::from_raw(geteuid().as_raw() + 1);
        let (name, _server, _offered) = server_for(stranger, "");
        assert!(ask(&name, 7).unwrap().is_none());

        let (name, _server, _offered) = server_for(geteuid(), "");
        let refused = fetch_from(stranger, &name, 7, || Ok(()));
        assert!(matches!(refused, Err(Error::OtherUser)));
    }

    #[test]
    fn an_answer_that_is_too_long_is_refused() {
        let (name, _server, _offered) = server_for(geteuid(), &"x".repeat(MOST_BYTES));
        assert!(matches!(ask(&name, 7), Err(Error::Malformed)));
    }

    #[test]
    fn a_server_survives_random_requests() {
        let (name, _server, _offered) = server_for(geteuid(), "text");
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
    fn a_random_answer_is_a_message_only_if_it_is_well_formed() {
        let name = format!("test/{}", fastrand::u64(..));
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
                Ok(message) => {
                    assert!(answer[0] == FOUND && answer.len() <= MOST_BYTES);
                    assert!(message.unwrap().files.is_empty());
                }
                Err(error) => assert!(matches!(error, Error::Malformed)),
            }
        }
    }
}
