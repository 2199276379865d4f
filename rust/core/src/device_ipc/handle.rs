//! The bytes that stand for a sent block.

use crc::{CRC_32_ISCSI, Crc};
use serde::{Deserialize, Serialize};

use crate::driver::GRANULE;
use crate::{Error, Result};

/// torch's own version, and a type that it does not know. So its allocator raises an error.
pub const HANDLE_PREFIX: &[u8] = b"\x02pinhold";
/// Of the handle and of the protocol.
const VERSION: u8 = 1;
/// torch takes any handle of this length for the runtime's own.
const LEGACY_LEN: usize = 64;
static CHECKSUM: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// A page, by the number of its sender's lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SentPage {
    pub id: u64,
    pub len: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct BlockHandle {
    /// The name of the sender's server, which no other process has had.
    pub sender: u64,
    /// For messages.
    pub pid: u32,
    /// The device as the sender names it, and as all do.
    pub ordinal: u32,
    pub uuid: u128,
    /// A later block in the same place has another, so a stale handle never opens it.
    pub serial: u64,
    /// Where the block is in its pages, when they lie end to end.
    pub offset: usize,
    pub size: usize,
    pub pages: Vec<SentPage>,
}

impl BlockHandle {
    pub fn to_bytes(&self) -> Vec<u8> {
        let body = postcard::to_allocvec_crc32(self, CHECKSUM.digest()).expect("plain numbers");
        let mut bytes = [HANDLE_PREFIX, &[VERSION], &body].concat();
        bytes.resize(bytes.len().max(LEGACY_LEN + 1), 0);
        bytes
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (version, body) = match bytes.strip_prefix(HANDLE_PREFIX) {
            Some([version, body @ ..]) => (*version, body),
            _ => (VERSION, &[][..]),
        };
        if version != VERSION {
            return Err(Error::DeviceIpc(format!(
                "a CUDA tensor's handle has version {version}, and this pinhold reads {VERSION}. \
                 Unless it is damaged, install the same pinhold for its sender and its receiver"
            )));
        }
        let handle = postcard::from_bytes_crc32::<Self>(body, CHECKSUM.digest()).ok();
        (handle.filter(|it| it.is_in_its_pages() && it.to_bytes() == bytes)).ok_or_else(|| {
            Error::DeviceIpc(format!(
                "a CUDA tensor's handle of {} bytes is damaged or cut short. Carry all of its bytes \
                 unchanged: there are more than the 64 of a legacy handle",
                bytes.len()
            ))
        })
    }

    fn is_in_its_pages(&self) -> bool {
        let is_whole = |page: &SentPage| page.len > 0 && page.len.is_multiple_of(GRANULE);
        let add = |sum: usize, page: &SentPage| sum.checked_add(page.len);
        let ends = (self.offset.checked_add(self.size)).zip(self.pages.iter().try_fold(0, add));
        self.pages.iter().all(is_whole) && ends.is_some_and(|(end, len)| end <= len && len > 0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn handles(lens: impl Strategy<Value = usize>) -> impl Strategy<Value = BlockHandle> {
        let page = (any::<u64>(), lens).prop_map(|(id, len)| SentPage { id, len });
        let bytes = || prop_oneof![0..GRANULE / 2, any::<usize>()];
        (any::<u64>(), any::<u8>(), bytes(), bytes(), vec(page, 0..4)).prop_map(
            |(sender, small, offset, size, pages)| BlockHandle {
                sender,
                pid: small.into(),
                ordinal: 0,
                uuid: small.into(),
                serial: small.into(),
                offset,
                size,
                pages,
            },
        )
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_very_bytes_of_a_handle_parse(
            handle in handles(Just(GRANULE)).prop_filter("whole", BlockHandle::is_in_its_pages),
            flip in 1..=u8::MAX,
        ) {
            let bytes = handle.to_bytes();
            prop_assert_ne!(bytes.len(), LEGACY_LEN);
            prop_assert_eq!(BlockHandle::parse(&bytes).unwrap(), handle);
            prop_assert!(BlockHandle::parse(&[&bytes[..], &[0]].concat()).is_err());
            for at in 0..bytes.len() {
                let mut damaged = bytes.clone();
                damaged[at] ^= flip;
                prop_assert!(BlockHandle::parse(&damaged).is_err());
                prop_assert!(BlockHandle::parse(&bytes[..at]).is_err());
            }
        }

        #[test]
        fn a_block_outside_its_pages_is_refused_whatever_its_checksum(
            handle in handles(prop_oneof![Just(0), Just(GRANULE), Just(1 << 63), any::<usize>()]),
        ) {
            let len: u128 = handle.pages.iter().map(|page| page.len as u128).sum();
            let is_inside = handle.offset as u128 + handle.size as u128 <= len && len < 1 << 64;
            prop_assert!(BlockHandle::parse(&handle.to_bytes()).is_err() || is_inside);
        }

        #[test]
        fn random_bytes_are_refused(body in vec(any::<u8>(), 0..200)) {
            let bytes = [HANDLE_PREFIX, &[VERSION], &body].concat();
            prop_assert!(BlockHandle::parse(&bytes).is_err());
        }
    }
}
