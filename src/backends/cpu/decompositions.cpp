// Eigen's decompositions. They are slow to compile, so this file is a unit of its own.
#include <Eigen/Eigenvalues>
#include <Eigen/QR>
#include <Eigen/SVD>

#include "backends/cpu/linalg.h"

namespace pumice::cpu {

void decompose(prim::Linalg::Kind kind, DenseMatrix<double> input, DenseMatrix<double> result) {
  using Kind = prim::Linalg::Kind;
  using Dense = Eigen::MatrixXd;
  using RowMajor = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Dense a = Eigen::Map<RowMajor>(input.data, input.rows, input.columns);
  Eigen::Map<RowMajor> out(result.data, result.rows, result.columns);
  const Eigen::Index rows = a.rows();
  const Eigen::Index columns = a.cols();
  if (kind == Kind::Orthogonal) {
    out.setIdentity();
    for (Eigen::Index k = std::min(columns, rows - 1); k-- > 0;) {
      Eigen::VectorXd v = a.col(k).segment(k, rows - 1 - k);
      v(0) = 1;
      const Eigen::RowVectorXd along = a(rows - 1, k) * (v.transpose() * out.bottomRows(v.size()));
      out.bottomRows(v.size()).noalias() -= v * along;
    }
  } else if (a.size() == 0) {
    if (kind == Kind::Svd) out.topRows(rows).setIdentity();
  } else if (kind == Kind::Householder) {
    const Eigen::HouseholderQR<Dense> qr(a);
    out.topRows(rows) = qr.matrixQR();
    out.row(rows).head(qr.hCoeffs().size()) = qr.hCoeffs();
  } else if (kind == Kind::Eigh) {
    const Eigen::SelfAdjointEigenSolver<Dense> solver(a);
    out << solver.eigenvectors(), solver.eigenvalues().transpose();
  } else if (!a.allFinite()) {
    out.setConstant(std::numeric_limits<double>::quiet_NaN());
  } else if (kind == Kind::SingularValues) {
    out = Eigen::BDCSVD<Dense>(a).singularValues().transpose();
  } else {
    const Eigen::BDCSVD<Dense> svd(a, out.cols() > columns
                                          ? Eigen::ComputeFullU | Eigen::ComputeFullV
                                          : Eigen::ComputeThinU | Eigen::ComputeThinV);
    out.topRows(rows) = svd.matrixU();
    out.row(rows).head(columns) = svd.singularValues();
    out.bottomLeftCorner(columns, columns) = svd.matrixV();
  }
}

}  // namespace pumice::cpu
