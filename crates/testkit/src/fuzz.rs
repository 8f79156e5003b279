//! Seeded fuzzing: a quick pass in every test run, and as long a one as `KERNITE_TEST_SECONDS` asks for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use crate::Random;
use crate::settings::setting;

/// Numbers at which checks tend to fail.
const EDGES: [i64; 12] = [0, 1, 2, 3, -1, 255, 65_536, 1 << 30, (1 << 31) - 1, 1 << 32, 1 << 40, i64::MAX];

/// Calls `target` on `cases` seeds. It says whether its input was accepted, and panics on a finding.
///
/// A whole pass must see both outcomes, or the inputs are too wild or too tame to test anything.
pub fn fuzz(name: &str, cases: usize, mut target: impl FnMut(&mut Random) -> bool) {
    let (asked, first) = (setting::<usize>("CASES"), setting::<u64>("SEED").unwrap_or(0));
    let (length, start) = (setting("SECONDS").map(Duration::from_secs), Instant::now());
    let (mut done, mut accepted, mut slowest) = (0, 0, (Duration::ZERO, first));
    while length.map_or(done < asked.unwrap_or(cases), |length| start.elapsed() < length) {
        let (seed, began) = (first + done as u64, Instant::now());
        if setting::<String>("TRACE").is_some() {
            eprintln!("{name}: seed {seed}");
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| target(&mut Random::new(seed))));
        let Ok(is_accepted) = outcome else {
            panic!("{name} failed; to repeat it, set KERNITE_TEST_CASES=1 and KERNITE_TEST_SEED={seed}")
        };
        (done, accepted) = (done + 1, accepted + usize::from(is_accepted));
        slowest = slowest.max((began.elapsed(), seed));
    }
    println!("{name} accepted {accepted} of {done} inputs; the slowest took {:.1?}, at seed {}", slowest.0, slowest.1);
    assert!(asked.is_some() || (1..done).contains(&accepted), "{name} accepted {accepted} of {done} inputs");
}

impl Random {
    /// `bytes` with one to three faults: flipped, cut, repeated, or with a binary or decimal number replaced.
    pub fn damaged(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for _ in 0..self.size(1..=3) {
            // Headers come first, and hold most of what can go wrong.
            let last = if self.chance(0.3) { bytes.len().min(16) } else { bytes.len() };
            let at = self.size(0..=last);
            let end = |len: usize| bytes.len().min(at + len);
            let (range, new) = match self.size(0..=11) {
                0 | 1 => (at..end(1), vec![self.bits() as u8]),
                2 => (at..end(1), Vec::from_iter(bytes.get(at).map(|byte| byte ^ 1 << self.size(0..=7)))),
                3 => (at..end(self.pick(&[1, 4, 30, 1 << 30])), Vec::new()),
                4 => (at..at, bytes[self.size(0..=at)..at].to_vec()),
                5 => (at..at, self.pick(&["-", "é", "\0", "\n", ",", ".", "\"", "[", "]", "{", "=", "x"]).into()),
                6 => (at / 4 * 4..end(4) / 4 * 4, (self.pick(&EDGES) as u32).to_le_bytes().into()),
                7 => (at / 4 * 4..end(4) / 4 * 4, (self.pick(&EDGES) as u32).to_be_bytes().into()),
                _ => {
                    let start = at + bytes[at..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
                    let digits = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                    (start..start + digits, self.decimal().into())
                }
            };
            bytes.splice(range, new);
        }
        bytes
    }

    /// As [`damaged`](Self::damaged), for a reader of text.
    pub fn damaged_text(&mut self, text: &str) -> String {
        String::from_utf8_lossy(&self.damaged(text.as_bytes())).into()
    }

    /// Mostly a number in `usual`, and with this probability one at an edge.
    pub fn wild(&mut self, usual: std::ops::RangeInclusive<usize>, probability: f64) -> usize {
        if self.chance(probability) { self.pick(&EDGES) as usize } else { self.size(usual) }
    }

    fn decimal(&mut self) -> String {
        match self.size(0..=9) {
            0 => self.pick(&["nan", "inf", "1e308", "1e-320", "0.5", "18446744073709551615"]).into(),
            _ => (self.wild(0..=12, 0.5) as i64).to_string(),
        }
    }
}
