//! SIMD dispatch, matrix products and vector mathematics for the algorithm crates. This is the only
//! crate that may contain `unsafe` code.

mod adam;
mod aligned;
mod error;
pub mod int8;
pub mod isa;
pub mod math;
pub mod matmul;
mod monitor;
mod padding;
mod prefetch;
pub mod rows;
pub mod tree_traversal;

pub use adam::Adam;
pub use aligned::AlignedVec;
pub use error::{Error, Result};
pub use monitor::Monitor;
pub use padding::{LANES, pad_length, pad_rows, unpad_rows};
pub use prefetch::prefetch;
