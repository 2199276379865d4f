//! Cards: what a rank writes to the store, so that the others can find it.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::{env, fs};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::Result;
use crate::error::Doing;

/// Changes with the card, the board and every message. None of them is ever stored for long.
const PROTOCOL: &str = "pinhold-symm-1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Card {
    pub rank: usize,
    pub size: usize,
    /// The name of the endpoint's post.
    pub post: u64,
    /// The key of a parcel that is on offer for this assembly only. It shows a stale card up.
    pub nonce: u64,
    pub gpu: u128,
    pub backend: String,
    pub node: String,
    pub host: String,
}

pub(crate) fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).doing("getting a random number")?;
    Ok(u64::from_ne_bytes(bytes))
}

/// One short word of printable characters.
fn word(text: &str) -> String {
    let tidy = |c: char| if c.is_ascii_graphic() { c } else { '_' };
    text.trim().chars().map(tidy).take(200).collect()
}

/// The same for processes that can share memory: those of one kernel that see the same sockets.
/// `PINHOLD_NODE` parts them further.
pub fn node() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host());
    let network = fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino());
    let chosen = env::var_os("PINHOLD_NODE").unwrap_or_default();
    let chosen = chosen.to_string_lossy();
    word(&format!("{}/{network}/{}", boot.trim(), chosen.trim()))
}

pub(crate) fn host() -> String {
    word(&rustix::system::uname().nodename().to_string_lossy())
}

/// As nvidia-smi writes it.
pub(crate) fn gpu_name(uuid: u128) -> String {
    let hex = format!("{uuid:032x}");
    let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hex[range]);
    format!("GPU-{}", parts.join("-"))
}

impl Card {
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.splitn(9, ' ');
        let mut next = || words.next().filter(|&next| word(next) == next);
        next().filter(|&first| first == PROTOCOL)?;
        Some(Self {
            rank: next()?.parse().ok()?,
            size: next()?.parse().ok()?,
            post: next()?.parse().ok()?,
            nonce: next()?.parse().ok()?,
            gpu: next()?.parse().ok()?,
            backend: next()?.into(),
            node: next()?.into(),
            host: next()?.into(),
        })
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PROTOCOL} {} {} ", self.rank, self.size)?;
        write!(f, "{} {} {} ", self.post, self.nonce, self.gpu)?;
        write!(f, "{} {} {}", self.backend, self.node, self.host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_card_is_refused_or_is_a_card() {
        let card = Card {
            rank: 1,
            size: 2,
            post: u64::MAX,
            nonce: 4,
            gpu: u128::MAX,
            backend: "cpu".into(),
            node: node(),
            host: host(),
        };
        assert_eq!(Card::parse(&card.to_string()), Some(card.clone()));
        assert_eq!(Card::parse(&card.to_string().replace("-1 ", "-2 ")), None);
        assert_eq!(Card::parse(&format!("{card} \x1b[2J")), None);

        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut bytes = card.to_string().into_bytes();
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
            bytes.truncate(rng.usize(..4 * bytes.len()));
            if let Some(parsed) = Card::parse(&String::from_utf8_lossy(&bytes)) {
                assert_eq!(Card::parse(&parsed.to_string()), Some(parsed));
            }
        }
    }
}
