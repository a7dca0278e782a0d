//! Solves systems with a positive definite matrix A = LLᵀ through W = L⁻¹, so that A⁻¹ = WᵀW.
//!
//! Recursive 2×2 block partitioning of A turns nearly all the computation into matrix products:
//!
//! ```text
//! W₁₁ = W(A₁₁),   L₂₁ = A₂₁W₁₁ᵀ,   W₂₂ = W(A₂₂ − L₂₁L₂₁ᵀ),   W₂₁ = −W₂₂L₂₁W₁₁.
//! ```

use veduta_kernels::matmul::{Matrix, compute_gram, matmul};
use veduta_kernels::{LANES, Monitor, Result, require};

/// Matrices up to this size use the unblocked algorithm, in f64.
const MAX_UNBLOCKED_SIZE: usize = 2 * LANES;

/// The inverse of a Cholesky factor.
pub(crate) struct InverseFactor {
    values: Vec<f32>,
    size: usize,
}

impl InverseFactor {
    /// Factorises `matrix`, reading only its lower triangle.
    pub fn new(matrix: Matrix, monitor: &Monitor) -> Result<Self> {
        let size = matrix.row_count();
        if size <= MAX_UNBLOCKED_SIZE {
            return Self::factorise_unblocked(matrix);
        }
        let upper_size = (size / 2).next_multiple_of(LANES);
        let lower_size = size - upper_size;
        let upper_inverse = Self::new(matrix.slice(0..upper_size, 0..upper_size), monitor)?;
        let factor_21 = matmul(
            matrix.slice(upper_size..size, 0..upper_size),
            upper_inverse.as_matrix().transpose(),
        )?;
        let factor_21 = Matrix::from_rows(&factor_21, upper_size);
        let mut schur_complement = compute_gram(factor_21);
        for (index, value) in schur_complement.iter_mut().enumerate() {
            *value = matrix.get(
                upper_size + index / lower_size,
                upper_size + index % lower_size,
            ) - *value;
        }
        monitor.check_cancelled()?;
        let lower_inverse = Self::new(Matrix::from_rows(&schur_complement, lower_size), monitor)?;
        let inverse_21 = matmul(factor_21, upper_inverse.as_matrix())?;
        let inverse_21 = matmul(
            lower_inverse.as_matrix(),
            Matrix::from_rows(&inverse_21, upper_size),
        )?;
        let mut values = Vec::with_capacity(size * size);
        for row in upper_inverse.values.chunks_exact(upper_size) {
            values.extend(
                row.iter()
                    .copied()
                    .chain(std::iter::repeat_n(0.0, lower_size)),
            );
        }
        for (left, right) in inverse_21
            .chunks_exact(upper_size)
            .zip(lower_inverse.values.chunks_exact(lower_size))
        {
            values.extend(left.iter().map(|value| -value).chain(right.iter().copied()));
        }
        Ok(Self { values, size })
    }

    fn factorise_unblocked(matrix: Matrix) -> Result<Self> {
        let size = matrix.row_count();
        let mut factor = vec![[0.0; MAX_UNBLOCKED_SIZE]; size];
        let mut inverse = vec![[0.0; MAX_UNBLOCKED_SIZE]; size];
        for row in 0..size {
            for column in 0..=row {
                let partial_sum: f64 = (0..column)
                    .map(|k| factor[row][k] * factor[column][k])
                    .sum();
                let residual = f64::from(matrix.get(row, column)) - partial_sum;
                factor[row][column] = if column < row {
                    residual / factor[column][column]
                } else {
                    residual.sqrt()
                };
            }
            require!(
                factor[row][row] > 0.0,
                "the penalty is too small for these vectors: the matrix is not positive definite"
            );
            for column in 0..=row {
                let partial_sum: f64 = (column..row)
                    .map(|k| factor[row][k] * inverse[k][column])
                    .sum();
                inverse[row][column] = (f64::from(column == row) - partial_sum) / factor[row][row];
            }
        }
        let values = inverse
            .iter()
            .flat_map(|row| &row[..size])
            .map(|&value| value as f32);
        Ok(Self {
            values: values.collect(),
            size,
        })
    }

    fn as_matrix(&self) -> Matrix<'_> {
        Matrix::from_rows(&self.values, self.size)
    }

    /// Returns A⁻¹ · `right`.
    pub fn solve(&self, right: Matrix) -> Result<Vec<f32>> {
        let intermediate = matmul(self.as_matrix(), right)?;
        matmul(
            self.as_matrix().transpose(),
            Matrix::from_rows(&intermediate, right.column_count()),
        )
    }

    /// Returns the principal submatrix of A⁻¹ at `indices`.
    pub fn compute_inverse_submatrix(&self, indices: &[usize]) -> Vec<f32> {
        let rows = self.values.chunks_exact(self.size);
        let columns: Vec<_> = rows
            .flat_map(|row| indices.iter().map(|&index| row[index]))
            .collect();
        compute_gram(Matrix::from_rows(&columns, indices.len()).transpose())
    }
}
