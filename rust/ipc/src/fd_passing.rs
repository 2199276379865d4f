//! Offering descriptors to other processes of the same user, by a key.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pinhold_os::sync::{Mutex, lock};

use crate::error::{Error, Result};
use crate::liveness::Liveness;
use crate::socket::{Packet, Received, Server, Socket};

/// The first byte of every answer that has a message.
const FOUND: u8 = 1;
/// How long a caller that has connected may take to ask. One that is dropped asks again.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(200);

/// What a server hands over. It must fit in a [`Packet`].
#[derive(Default)]
#[allow(missing_docs)]
pub struct Message {
    pub text: String,
    pub files: Vec<OwnedFd>,
}

impl From<Vec<OwnedFd>> for Message {
    fn from(files: Vec<OwnedFd>) -> Self {
        let text = String::new();
        Self { text, files }
    }
}

type Offers = Mutex<Vec<(u64, Arc<Message>)>>;

/// Serves messages on a thread of its own.
pub struct FdServer {
    offers: Arc<Offers>,
    _server: Server,
}

/// Keeps a message on offer.
pub struct Offered(Arc<Offers>, Arc<Message>);

impl FdServer {
    /// `None` if the name is taken.
    pub fn open(name: &str) -> Result<Option<Self>> {
        let offers = Arc::<Offers>::default();
        let served = offers.clone();
        let server = Server::open(name, move |caller| _ = answer(&served, &caller))?;
        Ok(server.map(|_server| Self { offers, _server }))
    }

    /// Answers each [`fetch`] of `key` with the message.
    pub fn offer(&self, key: u64, message: Message) -> Offered {
        let message = Arc::new(message);
        lock(&self.offers).push((key, message.clone()));
        Offered(self.offers.clone(), message)
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        lock(&self.0).retain(|(_, message)| !Arc::ptr_eq(message, &self.1));
    }
}

fn answer(offers: &Offers, caller: &Socket) -> Option<bool> {
    let deadline = Some(Instant::now() + REQUEST_TIMEOUT);
    let Received::Packet(request) = caller.receive(&Liveness::new(None), deadline).ok()? else {
        return None;
    };
    let is_asked = |&&(key, _): &&(u64, _)| request.bytes == key.to_ne_bytes();
    let message = lock(offers).iter().find(is_asked)?.1.clone();
    let bytes = [&[FOUND], message.text.as_bytes()].concat();
    caller.send(&bytes, &message.files).ok()
}

/// Asks the server of this name for a message, and calls `pause` while it has not answered. `None`
/// if there is no such server or message now.
pub fn fetch<E: From<Error>>(
    name: &str,
    key: u64,
    mut pause: impl FnMut() -> Result<(), E>,
) -> Result<Option<Message>, E> {
    let is_asked = |socket: &Socket| matches!(socket.send(&key.to_ne_bytes(), &[]), Ok(true));
    let Some(socket) = Socket::connect(name)?.filter(is_asked) else {
        return Ok(None);
    };
    let Packet { bytes, files } = loop {
        match socket.receive(&Liveness::new(None), Some(Instant::now()))? {
            Received::Packet(packet) => break packet,
            Received::Timeout => pause()?,
            Received::Closed => return Ok(None),
        }
    };
    let text = bytes.strip_prefix(&[FOUND]).ok_or(Error::Malformed)?;
    let text = String::from_utf8_lossy(text).into_owned();
    Ok(Some(Message { text, files }))
}

#[cfg(test)]
mod tests {
    use pinhold_os::PageFile;

    use super::*;
    use crate::socket::MOST_BYTES;

    fn serving(text: &str) -> (String, FdServer, Offered) {
        let name = format!("test/{}", fastrand::u64(..));
        let server = FdServer::open(&name).unwrap().unwrap();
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
        let (name, server, offered) = serving("text");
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
    fn an_answer_that_is_too_long_is_refused() {
        let (name, _server, _offered) = serving(&"x".repeat(MOST_BYTES));
        assert!(matches!(ask(&name, 7), Err(Error::Malformed)));
    }

    #[test]
    fn a_server_survives_random_requests() {
        let (name, _server, _offered) = serving("text");
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut request = 7u64.to_ne_bytes().to_vec();
            request.resize_with(rng.usize(..20), || rng.u8(..));
            let caller = Socket::connect(&name).unwrap().unwrap();
            caller.send(&request, &[]).unwrap();
            let answer = caller.receive(&Liveness::new(None), None).unwrap();
            assert_eq!(matches!(answer, Received::Packet(_)), request.len() == 8);
        }
    }

    #[test]
    fn a_random_answer_is_a_message_only_if_it_is_well_formed() {
        let name = format!("test/{}", fastrand::u64(..));
        let (accept, accepted) = std::sync::mpsc::channel();
        let _server = Server::open(&name, move |caller| accept.send(caller).unwrap());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut answer = vec![rng.u8(..3)];
            answer.resize_with(rng.usize(1..2 * MOST_BYTES), || rng.u8(..));
            let mut callers = Vec::new();
            let fetched = fetch(&name, 7, || {
                callers.push(accepted.recv().unwrap());
                callers[0].send(&answer, &[]).unwrap();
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
