//! What a rank writes to the store, so that the others can find it.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::{env, fs};

/// Changes with this format, the control block and every message. None of them is ever stored for
/// long.
const PROTOCOL: &str = "pinhold-symm-1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RankInfo {
    pub rank: usize,
    pub size: usize,
    /// The name of the endpoint's fd server.
    pub server: u64,
    /// The key of a message that is on offer for this assembly only. So stale info is noticed.
    pub nonce: u64,
    pub gpu: u128,
    pub backend: String,
    pub node: String,
    pub host: String,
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

impl RankInfo {
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.splitn(9, ' ');
        let mut next = || words.next().filter(|&next| word(next) == next);
        next().filter(|&first| first == PROTOCOL)?;
        Some(Self {
            rank: next()?.parse().ok()?,
            size: next()?.parse().ok()?,
            server: next()?.parse().ok()?,
            nonce: next()?.parse().ok()?,
            gpu: next()?.parse().ok()?,
            backend: next()?.into(),
            node: next()?.into(),
            host: next()?.into(),
        })
    }
}

impl fmt::Display for RankInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PROTOCOL} {} {} ", self.rank, self.size)?;
        write!(f, "{} {} {} ", self.server, self.nonce, self.gpu)?;
        write!(f, "{} {} {}", self.backend, self.node, self.host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_info_is_refused_or_is_well_formed() {
        let info = RankInfo {
            rank: 1,
            size: 2,
            server: u64::MAX,
            nonce: 4,
            gpu: u128::MAX,
            backend: "cpu".into(),
            node: node(),
            host: host(),
        };
        assert_eq!(RankInfo::parse(&info.to_string()), Some(info.clone()));
        assert_eq!(
            RankInfo::parse(&info.to_string().replace("-1 ", "-2 ")),
            None
        );
        assert_eq!(RankInfo::parse(&format!("{info} \x1b[2J")), None);

        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut bytes = info.to_string().into_bytes();
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
            bytes.truncate(rng.usize(..4 * bytes.len()));
            if let Some(parsed) = RankInfo::parse(&String::from_utf8_lossy(&bytes)) {
                assert_eq!(RankInfo::parse(&parsed.to_string()), Some(parsed));
            }
        }
    }
}
