//! A convolution in one line of text.

use std::fmt;
use std::str::FromStr;

use kernite::op::Conv;
use kernite::{DType, TensorDesc};

pub const SYNTAX: &str = "\
A problem is words apart by spaces or commas, in any order:
  fwd, dgrad or wgrad            the pass [default: fwd]
  f32, tf32, f64, f16 or bf16    the precision [default: f32]
  nchw or nhwc                   the layout [default: nchw]
  n=8 c=64 k=128                 the batch [default: 1], and the input and output channels
  size=28x28 window=3x3          the input and the filter; one number is a square, and three make it 3-D
  stride=1 pad=0 dilation=1      one number, or one for each axis
  groups=1

Example: kernite bench dgrad f32 nhwc n=8 c=128 k=128 size=28 window=3 pad=1";

const PASSES: [&str; 3] = ["fwd", "dgrad", "wgrad"];
const PRECISIONS: [&str; 5] = ["f32", "tf32", "f64", "f16", "bf16"];
const LAYOUTS: [&str; 2] = ["nchw", "nhwc"];
const KEYS: [&str; 9] = ["n", "c", "k", "size", "window", "stride", "pad", "dilation", "groups"];

/// The most that any number may be.
const LARGEST: usize = i32::MAX as usize;

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub pass: &'static str,
    precision: &'static str,
    layout: &'static str,
    batch: usize,
    channels: usize,
    filters: usize,
    groups: usize,
    size: Vec<usize>,
    window: Vec<usize>,
    stride: Vec<usize>,
    pad: Vec<usize>,
    dilation: Vec<usize>,
}

impl Problem {
    pub fn dtype(&self) -> DType {
        self.precision.parse().unwrap_or(DType::F32)
    }

    pub fn conv(&self) -> Conv {
        let conv = Conv::new().stride(&self.stride).padding(&self.pad).dilation(&self.dilation);
        conv.groups(self.groups).allow_tf32(self.precision == "tf32")
    }

    /// The input, the filter and the output.
    pub fn tensors(&self) -> kernite::Result<[TensorDesc; 3]> {
        let laid_out = |desc: TensorDesc| if self.layout == "nhwc" { desc.channels_last() } else { desc.contiguous() };
        let x = TensorDesc::new(self.dtype(), &[&[self.batch, self.channels], &self.size[..]].concat())?;
        let w =
            TensorDesc::new(self.dtype(), &[&[self.filters, self.channels / self.groups], &self.window[..]].concat())?;
        Ok([x, w, *self.conv().forward(&x, &w)?.output()].map(laid_out))
    }
}

/// The words of a problem that are not yet understood.
struct Words<'a>(Vec<&'a str>);

impl<'a> Words<'a> {
    /// Takes the only word that `read` understands.
    fn take<T>(&mut self, what: &str, read: impl Fn(&'a str) -> Option<T>) -> Result<Option<T>, String> {
        let taken: Vec<_> = self.0.extract_if(.., |word| read(word).is_some()).collect();
        match taken[..] {
            [first, second, ..] => Err(format!("{what} is given twice: {first:?} and {second:?}")),
            _ => Ok(taken.first().and_then(|word| read(word))),
        }
    }

    /// One of `choices`, the first by default.
    fn choice(&mut self, what: &str, choices: &[&'static str]) -> Result<&'static str, String> {
        Ok(self.take(what, |word| choices.iter().copied().find(|&choice| choice == word))?.unwrap_or(choices[0]))
    }

    /// The numbers of `key=AxB..`. Only those with a default of 0 may be 0.
    fn numbers(&mut self, key: &str, default: Option<usize>) -> Result<Vec<usize>, String> {
        let Some(text) = self.take(key, |word| word.strip_prefix(key)?.strip_prefix('='))? else {
            return default.map(|value| vec![value]).ok_or_else(|| format!("{key}= is missing"));
        };
        let least = default.unwrap_or(1);
        let number = |digits: &str| digits.parse().ok().filter(|number| (least..=LARGEST).contains(number));
        let numbers: Option<_> = text.split(['x', '×']).map(number).collect();
        numbers.ok_or_else(|| format!("{key} is {text:?}; expected whole numbers from {least} to {LARGEST}"))
    }

    /// `count` numbers, or one for all.
    fn each(&mut self, key: &str, count: usize, default: Option<usize>) -> Result<Vec<usize>, String> {
        match self.numbers(key, default)? {
            numbers if numbers.len() == 1 => Ok(numbers.repeat(count)),
            numbers if numbers.len() == count => Ok(numbers),
            numbers => Err(format!("{key} has {} numbers; expected {count}", numbers.len())),
        }
    }
}

impl FromStr for Problem {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase().split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let mut words =
            Words(text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty()).collect());
        let pass = words.choice("the pass", &PASSES)?;
        let (precision, layout) = (words.choice("the precision", &PRECISIONS)?, words.choice("the layout", &LAYOUTS)?);
        if let Some(word) =
            words.0.iter().find(|word| !word.split_once('=').is_some_and(|(key, _)| KEYS.contains(&key)))
        {
            let flags = [&PASSES[..], &PRECISIONS, &LAYOUTS].concat().join(", ");
            return Err(format!("unknown word {word:?}; expected {flags}, {}=", KEYS.join("=, ")));
        }
        let size = match words.numbers("size", None)? {
            size if size.len() == 1 => size.repeat(2),
            size if size.len() > 3 => return Err(format!("size has {} numbers; the limit is 3", size.len())),
            size => size,
        };
        let mut one = |key, default| words.each(key, 1, default).map(|numbers| numbers[0]);
        let (batch, channels, filters) = (one("n", Some(1))?, one("c", None)?, one("k", None)?);
        let groups = one("groups", Some(1))?;
        if channels % groups != 0 {
            return Err(format!("c is {channels}, which {groups} groups cannot share"));
        }
        let mut each = |key, default| words.each(key, size.len(), default);
        let (window, stride) = (each("window", None)?, each("stride", Some(1))?);
        let (pad, dilation) = (each("pad", Some(0))?, each("dilation", Some(1))?);
        let problem =
            Self { pass, precision, layout, batch, channels, filters, groups, size, window, stride, pad, dilation };
        problem.tensors().map_err(|error| error.to_string())?;
        Ok(problem)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pass, precision, layout, batch, channels, filters, groups, .. } = self;
        write!(f, "{pass} {precision} {layout} n={batch} c={channels} k={filters}")?;
        for (key, numbers) in KEYS[3..].iter().zip([&self.size, &self.window, &self.stride, &self.pad, &self.dilation])
        {
            write!(f, " {key}={}", numbers.iter().map(usize::to_string).collect::<Vec<_>>().join("x"))?;
        }
        write!(f, " groups={groups}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: &str = "dgrad bf16 nhwc n=2 c=6 k=4 size=9x8 window=3x3 stride=2x1 pad=1x1 dilation=1x1 groups=2";

    #[test]
    fn order_case_and_separators_do_not_matter() {
        let typed = " NHWC,groups = 2\tk=4, C=6 size=9×8 window=3 pad=1 stride=2X1 n=2 BF16 dgrad\r\n";
        let problem: Problem = typed.parse().unwrap();
        assert_eq!(problem.to_string(), FULL);
        assert_eq!(problem.tensors().unwrap()[2], TensorDesc::new(DType::BF16, &[2, 4, 5, 8]).unwrap().channels_last());
        assert!(SYNTAX.split("kernite bench").last().unwrap().parse::<Problem>().is_ok());
    }

    #[test]
    fn each_mistake_is_named() {
        let mistakes = [
            ("", "size= is missing"),
            ("c=1 size=4 window=3", "k= is missing"),
            ("c=1 k=1 size=4 window=3 padding=1", "unknown word \"padding=1\""),
            ("c=1 k=1 size=4,4 window=3", "unknown word \"4\""),
            ("c=1 k=1 size=4 window=3 f32 f16", "the precision is given twice"),
            ("c=1 k=1 size=4 window=3 k=2", "k is given twice"),
            ("c=1 k=1 size=4 window=3 stride=0", "stride is \"0\""),
            ("c=1 k=1 size=4.5 window=3", "size is \"4.5\""),
            ("c=1 k=1 size=4 window=3x3x3", "window has 3 numbers; expected 2"),
            ("c=1 k=1 size=1x1x1x1 window=1", "the limit is 3"),
            ("c=3 k=2 size=4 window=3 groups=2", "c is 3"),
            ("c=1 k=1 size=4 window=5", "the filter spans 5"),
            ("n=2000000000 c=2000000000 k=1 size=2000000000 window=1", "past the limit"),
        ];
        for (text, words) in mistakes {
            let message = text.parse::<Problem>().unwrap_err();
            assert!(message.contains(words), "{text}: {message}");
        }
    }

    #[test]
    fn fuzz_problem_strings() {
        testkit::fuzz("problem strings", 20_000, |random| {
            let read = random.damaged_text(FULL).parse::<Problem>();
            read.map(|problem| assert_eq!(problem.to_string().parse(), Ok(problem))).is_ok()
        });
    }
}
