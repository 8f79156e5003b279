//! Taking turns at host memory.
//!
//! The borrow checker keeps runs and transfers apart. A replay borrows nothing, so on the CPU all three claim the
//! allocations that they use, and wait only where a replay is one of the two and one of the two writes.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::error::{Result, ensure};

/// How an allocation is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    Write,
    ReplayRead,
    ReplayWrite,
}

impl Mode {
    const ALL: [Self; 4] = [Self::Read, Self::Write, Self::ReplayRead, Self::ReplayWrite];

    fn excludes(self, other: Self) -> bool {
        use Mode::{ReplayRead, ReplayWrite, Write};
        matches!((self, other), (ReplayWrite, _) | (_, ReplayWrite) | (ReplayRead, Write) | (Write, ReplayRead))
    }
}

/// The lock of one allocation. Those who wait get in by order of arrival, so a loop of replays starves nobody.
#[derive(Default)]
pub(crate) struct Access {
    users: Mutex<Users>,
    changed: Condvar,
    is_recorded: AtomicBool,
}

#[derive(Default)]
struct Users {
    /// By mode.
    inside: [usize; Mode::ALL.len()],
    tickets_issued: u64,
    tickets_served: u64,
}

impl Users {
    fn admit(&self, mode: Mode) -> bool {
        Mode::ALL.into_iter().zip(self.inside).all(|(other, count)| count == 0 || !mode.excludes(other))
    }

    fn has_queue(&self) -> bool {
        self.tickets_issued != self.tickets_served
    }
}

impl Access {
    /// Must be called while the recording still borrows the memory, which orders it with every use that could clash.
    pub fn mark_recorded(&self) {
        self.is_recorded.store(true, Relaxed);
    }

    /// Memory that no recording has had needs no claim.
    #[inline]
    pub fn is_recorded(&self) -> bool {
        self.is_recorded.load(Relaxed)
    }

    fn try_enter(&self, mode: Mode, jumps_queue: bool) -> bool {
        let mut users = self.users();
        let enters = users.admit(mode) && (jumps_queue || !users.has_queue());
        users.inside[mode as usize] += usize::from(enters);
        enters
    }

    fn enter(&self, mode: Mode) {
        let mut users = self.users();
        let ticket = users.tickets_issued;
        users.tickets_issued += 1;
        let must_wait = |users: &mut Users| users.tickets_served != ticket || !users.admit(mode);
        let mut users = self.changed.wait_while(users, must_wait).unwrap_or_else(PoisonError::into_inner);
        users.tickets_served += 1;
        users.inside[mode as usize] += 1;
        self.wake(&users);
    }

    fn leave(&self, mode: Mode) {
        let mut users = self.users();
        users.inside[mode as usize] -= 1;
        self.wake(&users);
    }

    fn wake(&self, users: &Users) {
        if users.has_queue() {
            self.changed.notify_all();
        }
    }

    fn users(&self) -> MutexGuard<'_, Users> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

thread_local!(static IS_IN_BODY: Cell<bool> = const { Cell::new(false) });

/// Runs a part of a custom kernel's CPU body. Its run holds claims, so whatever it calls must not wait for one.
#[inline]
pub(crate) fn in_body<T>(body: impl FnOnce() -> T) -> T {
    let was_in_body = IS_IN_BODY.replace(true);
    let _restore = OnDrop(|| IS_IN_BODY.set(was_in_body));
    body()
}

/// Runs `work` with all of `claims` held. No two of them may exclude each other.
///
/// It holds nothing while it waits, so it cannot deadlock, in whatever order the claims come.
pub(crate) fn holding<'a>(
    claims: impl Iterator<Item = (&'a Access, Mode)> + Clone,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (is_in_body, claims) = (IS_IN_BODY.get(), claims.enumerate());
    let mut awaited = None;
    while let Some((refused, (access, mode))) =
        claims.clone().find(|&(index, (access, mode))| awaited != Some(index) && !access.try_enter(mode, is_in_body))
    {
        let held = claims.clone().filter(|&(index, _)| index < refused || awaited == Some(index));
        held.for_each(|(_, (access, mode))| access.leave(mode));
        ensure!(
            !is_in_body,
            "a custom kernel's CPU body would have to wait for a tensor that it shares with a replay; \
             make the tensor an operand of the kernel"
        );
        access.enter(mode);
        awaited = Some(refused);
    }
    let _release = OnDrop(|| claims.clone().for_each(|(_, (access, mode))| access.leave(mode)));
    work()
}

/// Cleans up after a panic too.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
