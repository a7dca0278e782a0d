//! Thread pools. Each Python thread has a thread limit, and its own rayon pool of that size.
//!
//! rayon's global pool is never used: it would ignore the limit, and hang in a forked child.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use veduta_kernels::Monitor;

use crate::convert::{OrRaise, Raisable};

/// The interval at which a long call checks for Ctrl-C and reports progress.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    static THREAD_LIMIT: Cell<usize> = const { Cell::new(1) };
    static POOL: RefCell<Option<(u32, Arc<ThreadPool>)>> = const { RefCell::new(None) };
}

/// Sets how many threads the calling thread's native calls use, and returns the former number.
#[pyfunction]
pub fn set_threads(count: usize) -> usize {
    THREAD_LIMIT.replace(count.max(1))
}

/// How many threads the calling thread's native calls use.
#[pyfunction]
pub fn get_threads() -> usize {
    THREAD_LIMIT.get()
}

/// The cores that this process may use, given its affinity and its cgroup's CPU quota.
#[pyfunction]
pub fn count_available_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn get_pool() -> PyResult<Arc<ThreadPool>> {
    POOL.with_borrow_mut(|cached| {
        let process = std::process::id();
        // A pool inherited through fork has no threads, and its locks may be held for ever.
        std::mem::forget(cached.take_if(|(owner, _)| *owner != process));
        cached.take_if(|(_, pool)| pool.current_num_threads() != THREAD_LIMIT.get());
        if let Some((_, pool)) = cached {
            return Ok(pool.clone());
        }
        let pool = ThreadPoolBuilder::new()
            .num_threads(THREAD_LIMIT.get())
            .build();
        let pool = Arc::new(pool.map_err(|error| PyOSError::new_err(error.to_string()))?);
        *cached = Some((process, pool.clone()));
        Ok(pool)
    })
}

/// Runs `function` on this thread's pool, without the GIL. It should take well under a second.
pub fn run_in_pool<T: Send>(py: Python<'_>, function: impl FnOnce() -> T + Send) -> PyResult<T> {
    let pool = get_pool()?;
    Ok(py.detach(|| pool.install(function)))
}

/// Applies `function`, which must not use rayon, to each item in parallel and without the GIL.
pub fn try_map_owned<I: Send, T: Send, E: Raisable + Send>(
    py: Python<'_>,
    items: Vec<I>,
    function: impl Fn(I) -> Result<T, E> + Sync + Send,
) -> PyResult<Vec<T>> {
    let results: Vec<_> = if get_threads() == 1 || items.len() == 1 {
        // Waking another thread would cost more than small jobs take.
        py.detach(|| items.into_iter().map(function).collect())
    } else {
        run_in_pool(py, || items.into_par_iter().map(function).collect())?
    };
    results.into_iter().collect::<Result<_, _>>().or_raise()
}

/// [`try_map_owned`] for borrowed items.
pub fn try_map<I: Sync, T: Send, E: Raisable + Send>(
    py: Python<'_>,
    items: &[I],
    function: impl Fn(&I) -> Result<T, E> + Sync + Send,
) -> PyResult<Vec<T>> {
    try_map_owned(py, items.iter().collect(), function)
}

/// Runs a long `function`, which Ctrl-C cancels. `on_progress` receives increments in percent.
pub fn run_monitored<T: Send>(
    py: Python<'_>,
    on_progress: Option<Py<PyAny>>,
    function: impl FnOnce(&Monitor) -> T + Send,
) -> PyResult<T> {
    let (pool, monitor, mut reported) = (get_pool()?, &Monitor::default(), 0);
    let mut poll_python = |py: Python<'_>| {
        let percent = (100.0 * monitor.progress()) as usize;
        if let Some(on_progress) = on_progress.as_ref().filter(|_| percent > reported) {
            on_progress.call1(py, (percent - std::mem::replace(&mut reported, percent),))?;
        }
        py.check_signals()
    };
    let result = py.detach(|| {
        let (sender, receiver) = channel();
        pool.in_place_scope(|scope| {
            scope.spawn(move |_| drop(sender.send(function(monitor))));
            loop {
                match receiver.recv_timeout(CHECK_INTERVAL) {
                    Ok(result) => return Ok(Some(result)),
                    Err(RecvTimeoutError::Disconnected) => return Ok(None),
                    Err(RecvTimeoutError::Timeout) => {
                        Python::attach(&mut poll_python).inspect_err(|_| monitor.cancel())?
                    }
                }
            }
        })
    });
    result.map(|result| result.expect("the scope propagates a panic in its task"))
}
