//! Finding the epilogues that networks have most, which products do without passes.

use super::schedule::{Number, Operand, Schedule, Work};
use crate::op::Activation;
use crate::op::pointwise::{MAX_STEPS, RealFn};

/// What is done to the result, in this order. An `I` stands for an input.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Chain<I> {
    pub addends: [Option<I>; 2],
    pub activation: Option<Activation>,
    /// A factor for values below 0: PReLU.
    pub slope: Option<I>,
    pub factor: Option<I>,
    pub last_addend: Option<I>,
}

impl<I> Default for Chain<I> {
    fn default() -> Self {
        Self { addends: [None, None], activation: None, slope: None, factor: None, last_addend: None }
    }
}

impl<I: Copy> Chain<I> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.addends[0].is_none() && self.only_adds()
    }

    /// The same steps, if `convert` takes each input.
    #[inline]
    pub fn try_map<J>(&self, convert: impl Fn(I) -> Option<J>) -> Option<Chain<J>> {
        let each = |input: Option<I>| input.map_or(Some(None), |input| convert(input).map(Some));
        Some(Chain {
            addends: [each(self.addends[0])?, each(self.addends[1])?],
            activation: self.activation,
            slope: each(self.slope)?,
            factor: each(self.factor)?,
            last_addend: each(self.last_addend)?,
        })
    }

    #[inline]
    fn only_adds(&self) -> bool {
        self.activation.is_none() && self.slope.or(self.factor).or(self.last_addend).is_none()
    }

    fn plus(mut self, input: I) -> Option<Self> {
        let early = self.addends.iter().position(Option::is_none).filter(|_| self.only_adds());
        let place = match early {
            Some(early) => &mut self.addends[early],
            None => &mut self.last_addend,
        };
        place.replace(input).is_none().then_some(self)
    }
}

/// What a register holds.
#[derive(Clone, Copy)]
enum Held {
    Input(usize),
    Result(Chain<usize>),
}

impl Schedule {
    /// All that it does, if that is a chain. An input is its place among the schedule's.
    pub fn as_chain(&self) -> Option<Chain<usize>> {
        let mut registers = [None; MAX_STEPS];
        let held = |registers: &[Option<Held>], operand: &Operand| match *operand {
            Operand { register: Some(register), factor: Number::One, is_negated: false } => {
                registers[usize::from(register)]
            }
            _ => None,
        };
        for pass in self.passes() {
            let present = pass.operands.iter().filter(|&&operand| operand != Operand::ABSENT);
            let mut operands: Vec<_> = present.map(|operand| held(&registers, operand)).collect::<Option<_>>()?;
            if pass.work != Work::Leak {
                operands.sort_by_key(|operand| matches!(operand, Held::Input(_)));
            }
            registers[usize::from(pass.out)] = Some(match (pass.work, &operands[..]) {
                (Work::FetchResult, _) => Held::Result(Chain::default()),
                (Work::Fetch(input), _) => Held::Input(input.into()),
                (Work::Sum(curve), [Held::Result(chain), terms @ ..]) => {
                    let sum = terms.iter().try_fold(*chain, |sum, term| match *term {
                        Held::Input(input) => sum.plus(input),
                        Held::Result(_) => None,
                    })?;
                    let activation = curve.map(|curve| self.activation(curve));
                    if activation.is_some() && !sum.only_adds() {
                        return None;
                    }
                    Held::Result(Chain { activation: activation.or(sum.activation), ..sum })
                }
                (Work::Leak, &[Held::Result(chain), Held::Input(slope)]) if chain.only_adds() => {
                    Held::Result(Chain { slope: Some(slope), ..chain })
                }
                (Work::Binary(RealFn::Multiply), &[Held::Result(chain), Held::Input(factor)])
                    if chain.factor.or(chain.last_addend).is_none() =>
                {
                    Held::Result(Chain { factor: Some(factor), ..chain })
                }
                _ => return None,
            });
        }
        match held(&registers, &self.last)? {
            Held::Result(chain) => Some(chain),
            Held::Input(_) => None,
        }
    }
}
