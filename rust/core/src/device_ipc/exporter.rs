//! The sender's side: handles for its blocks, and a thread that answers each receiver.
//!
//! torch's expandable segments keep a descriptor open for each page, which the receiver takes with
//! `pidfd_getfd`. Here a page is exported only when a receiver asks. So no descriptor stays open
//! for each page and no privilege is needed, but the sender must be running.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use pinhold_ipc::leases::{Leases, SLOTS};
use pinhold_ipc::liveness::Liveness;
use pinhold_ipc::socket::{self, MOST_FILES, Received, Server, Socket};
use pinhold_os::sync::lock_anyway;
use pinhold_os::{PerProcess, unless_exiting};

use super::handle::BlockHandle;
use super::protocol::{self, Introduction, NOTICE, Refusal, Request};
use super::sent::{ReceiverLeases, RefCounters, SentBlocks};
use crate::driver::SharingDriver;
use crate::vmm::{Gpu, PhysicalPage};
use crate::{Error, Result};

/// A dying process's sockets may close before its kernels stop. Its pidfd tells of both, and without
/// one this is taken to be long enough.
const LONGEST_DEATH: Duration = Duration::from_secs(5);
/// For receivers to unmap the pages that have been released. One that is stopped does so later.
const LONGEST_UNMAP: Duration = Duration::from_secs(2);
/// When the last exported descriptor closes, driver 580 spends 0.7 ms, and as much on the next export. So
/// one stays open for this long. It keeps its page, in a forked child too.
const DESCRIPTOR_KEPT: Duration = Duration::from_millis(20);

/// Any allocator of the process may release a page that was sent.
static SENDERS: PerProcess<Mutex<Vec<Weak<Sender>>>> = PerProcess::new();

/// Sends the blocks of any device.
pub struct Exporter {
    sender: Arc<Sender>,
    _server: Server,
}

struct Sender {
    name: u64,
    driver: Arc<dyn SharingDriver>,
    counters: Box<dyn RefCounters>,
    leases: Arc<Leases>,
    /// It is taken under a block table's lock. No driver call is made under it.
    blocks: Mutex<SentBlocks>,
    receivers: Mutex<Vec<Weak<Receiver>>>,
}

struct Receiver {
    leases: ReceiverLeases,
    liveness: Liveness,
    /// The second socket, and how many notices it has yet to answer.
    notices: Mutex<(Socket, usize)>,
    /// The last that it was sent, and until when that stays open.
    descriptor: Mutex<Option<(OwnedFd, Instant)>>,
}

/// A block that receivers can open, until [`try_end`](Self::try_end) succeeds.
pub(crate) struct SentBlock {
    sender: Arc<Sender>,
    serial: u64,
    pub handle: Vec<u8>,
}

impl SentBlock {
    /// False while a receiver has it open. It makes no system call.
    pub fn try_end(&self) -> bool {
        lock_anyway(&self.sender.blocks).try_end(self.serial)
    }
}

fn cannot_send(cause: impl std::fmt::Display) -> Error {
    Error::DeviceIpc(format!("a CUDA tensor cannot be sent: {cause}"))
}

impl Exporter {
    /// Starts its server.
    pub fn new(driver: Arc<dyn SharingDriver>, counters: Box<dyn RefCounters>) -> Result<Self> {
        let failed = |error| cannot_send(protocol::describe(error));
        let sender = Arc::new(Sender {
            name: socket::random().map_err(failed)?,
            driver,
            counters,
            leases: Leases::new().map_err(failed)?,
            blocks: Mutex::default(),
            receivers: Mutex::default(),
        });
        let served = sender.clone();
        let server = Server::open(&protocol::server_name(sender.name), move |caller| {
            let sender = served.clone();
            let _ = protocol::spawn("pinhold-sender", move || sender.serve(&caller));
        });
        let server = server.map_err(failed)?;
        let _server = server.ok_or_else(|| cannot_send("the name of its socket is taken"))?;
        lock_anyway(SENDERS.get_or_init(Mutex::default)).push(Arc::downgrade(&sender));
        Ok(Self { sender, _server })
    }

    /// For `size` bytes from `offset` in a device's `pages`, which the caller keeps until the block ends.
    pub(crate) fn add(
        &self,
        ordinal: u32,
        pages: &[Arc<PhysicalPage>],
        offset: usize,
        size: usize,
    ) -> Result<SentBlock> {
        let (sender, uuid) = (self.sender.clone(), self.sender.driver.uuid(ordinal)?);
        let added = lock_anyway(&sender.blocks).add(pages, &sender.leases);
        let (serial, pages) = added.ok_or_else(|| {
            cannot_send(format!("{SLOTS} pages have been sent. Call empty_cache()"))
        })?;
        let handle = BlockHandle {
            sender: sender.name,
            pid: std::process::id(),
            ordinal,
            uuid,
            serial,
            offset,
            size,
            pages,
        };
        Ok(SentBlock {
            sender,
            serial,
            handle: handle.to_bytes(),
        })
    }
}

/// A page's memory is free only once its receivers have unmapped it too. So this tells them of the pages
/// that have been released, and waits for that. The caller must not hold a block table's lock.
pub(crate) fn tell_receivers_of_releases() {
    let senders = SENDERS.get().map(living).unwrap_or_default();
    for sender in senders {
        if lock_anyway(&sender.blocks).end_released_pages() {
            let (all, deadline) = (living(&sender.receivers), Instant::now() + LONGEST_UNMAP);
            let answering = Vec::from_iter(all.iter().filter(|it| it.send_notice()));
            answering.iter().for_each(|it| it.take_answers(deadline));
        }
    }
}

fn living<T>(all: &Mutex<Vec<Weak<T>>>) -> Vec<Arc<T>> {
    let mut all = lock_anyway(all);
    all.retain(|each| each.strong_count() > 0);
    all.iter().filter_map(Weak::upgrade).collect()
}

impl Receiver {
    fn keep(&self, file: Option<OwnedFd>) {
        *lock_anyway(&self.descriptor) = file.map(|file| (file, Instant::now() + DESCRIPTOR_KEPT));
    }

    /// False if it is not worth a wait, as when it has not answered the last.
    fn send_notice(&self) -> bool {
        self.keep(None);
        self.take_answers(Instant::now());
        let (socket, unanswered) = &mut *lock_anyway(&self.notices);
        *unanswered += usize::from(matches!(socket.send(NOTICE, &[]), Ok(true)));
        *unanswered == 1
    }

    fn take_answers(&self, deadline: Instant) {
        let (socket, unanswered) = &mut *lock_anyway(&self.notices);
        while *unanswered > 0
            && let Ok(Received::Packet(_)) = socket.receive(&self.liveness, Some(deadline))
        {
            *unanswered -= 1;
        }
    }
}

type Answer = std::result::Result<Vec<OwnedFd>, Refusal>;

fn answer(socket: &Socket, number: u64, answer: Answer) {
    let files = answer.as_deref().unwrap_or_default();
    let message = protocol::encode(number, &answer.as_ref().map(drop));
    if let Err(error) = socket.send(&message, files) {
        let refusal = Err::<(), _>(failed(error));
        let _ = socket.send(&protocol::encode(number, &refusal), &[]);
    }
}

fn failed(error: pinhold_ipc::Error) -> Refusal {
    Refusal::Failed(protocol::describe(error))
}

impl Sender {
    /// Answers one receiver until it is gone, and then ends its holds.
    fn serve(&self, socket: &Socket) {
        let receiver = match self.meet(socket) {
            Ok(receiver) => receiver,
            Err(error) => return answer(socket, 0, Err(failed(error))),
        };
        loop {
            let deadline = lock_anyway(&receiver.descriptor)
                .as_ref()
                .map(|kept| kept.1);
            match socket.receive(&receiver.liveness, deadline) {
                Ok(Received::Closed) => break,
                Ok(Received::Timeout) => receiver.keep(None),
                Ok(Received::Packet(packet)) => {
                    if let Ok((number, request)) = protocol::decode(&packet)
                        && let Some(done) = unless_exiting(|| self.grant(&receiver, request))
                    {
                        answer(socket, number, done);
                    }
                }
                // Its holds stay, and the request runs out of time.
                Err(_) => {}
            }
        }
        receiver.keep(None);
        receiver.liveness.wait(Instant::now() + LONGEST_DEATH);
        unless_exiting(|| lock_anyway(&self.blocks).forget(&receiver.leases, &*self.counters));
    }

    fn meet(&self, socket: &Socket) -> std::result::Result<Arc<Receiver>, pinhold_ipc::Error> {
        let Received::Packet(mut hello) = socket.receive(&Liveness::new(None), None)? else {
            return Err(pinhold_ipc::Error::Malformed);
        };
        let ((0, Request::Hello), Some(notices)) = (protocol::decode(&hello)?, hello.files.pop())
        else {
            return Err(pinhold_ipc::Error::Malformed);
        };
        let Introduction { leases, liveness } = Introduction::read(hello.files)?;
        let receiver = Arc::new(Receiver {
            leases: Arc::new(leases),
            liveness,
            notices: Mutex::new((notices.into(), 0)),
            descriptor: Mutex::default(),
        });
        let mut all = lock_anyway(&self.receivers);
        all.retain(|each| each.strong_count() > 0);
        all.push(Arc::downgrade(&receiver));
        answer(socket, 0, Ok(Introduction::own(&self.leases)?));
        Ok(receiver)
    }

    fn grant(&self, receiver: &Receiver, request: Request) -> Answer {
        match request {
            Request::Open {
                serial,
                lease,
                counter,
            } => {
                let (by, mut blocks) = ((&receiver.leases, lease), lock_anyway(&self.blocks));
                let is_open = blocks.open(serial, by, counter, &*self.counters);
                is_open.then(Vec::new).ok_or(Refusal::Stale)
            }
            Request::Export { serial, pages } if pages.len() <= MOST_FILES => {
                let export = |index| {
                    let page = lock_anyway(&self.blocks).page(serial, index);
                    self.export(&*page.ok_or(Refusal::Stale)?)
                };
                let files: Vec<_> = pages.into_iter().map(export).collect::<Answer>()?;
                receiver.keep(files.last().and_then(|file| file.try_clone().ok()));
                Ok(files)
            }
            _ => Err(failed(pinhold_ipc::Error::Malformed)),
        }
    }

    fn export(&self, page: &PhysicalPage) -> std::result::Result<OwnedFd, Refusal> {
        let (driver, device) = (self.driver.clone(), page.device());
        Gpu { driver, device }.export_page(page).map_err(|error| {
            Refusal::Failed(format!(
                "{error}. If descriptors are short there, raise ulimit -n. If the GPU cannot export \
                 pages, set expandable_segments:False there"
            ))
        })
    }
}
