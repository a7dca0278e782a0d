//! Multiplies two small matrices with the fastest instruction set of this CPU.

use veduta_kernels::matmul::{Matrix, matmul};
use veduta_kernels::{Result, isa};

fn main() -> Result<()> {
    let matrix = Matrix::new(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 2, 3)?;
    println!(
        "{}: {:?}",
        isa::get_level_name(isa::get_level()),
        matmul(matrix, matrix.transpose())?
    );
    Ok(())
}
