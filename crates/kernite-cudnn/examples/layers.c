/* Runs a convolution, LRN and max pooling through cuDNN's API on a machine with no GPU, and checks each result. */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The declarations that this program needs. Where CUDA is installed, NVIDIA's <cudnn.h> serves instead. */
typedef struct Opaque *Handle, *Descriptor;
enum { NCHW = 0, FLOAT = 0, CROSS_CORRELATION = 1, IMPLICIT_PRECOMP_GEMM = 1, CROSS_CHANNEL = 0, MAX = 0, KEEP_NAN = 1 };

int cudnnCreate(Handle *), cudnnDestroy(Handle);
void cudnnGetLastErrorString(char *, size_t);
int cudnnCreateTensorDescriptor(Descriptor *), cudnnDestroyTensorDescriptor(Descriptor);
int cudnnCreateFilterDescriptor(Descriptor *), cudnnDestroyFilterDescriptor(Descriptor);
int cudnnCreateConvolutionDescriptor(Descriptor *), cudnnDestroyConvolutionDescriptor(Descriptor);
int cudnnCreateLRNDescriptor(Descriptor *), cudnnDestroyLRNDescriptor(Descriptor);
int cudnnCreatePoolingDescriptor(Descriptor *), cudnnDestroyPoolingDescriptor(Descriptor);
int cudnnSetTensor4dDescriptor(Descriptor, int format, int type, int n, int c, int h, int w);
int cudnnSetFilter4dDescriptor(Descriptor, int type, int format, int k, int c, int h, int w);
int cudnnSetConvolution2dDescriptor(Descriptor, int pad_h, int pad_w, int stride_h, int stride_w, int dilation_h,
                                    int dilation_w, int mode, int type);
int cudnnSetLRNDescriptor(Descriptor, unsigned window, double alpha, double beta, double k);
int cudnnSetPooling2dDescriptor(Descriptor, int mode, int nan, int h, int w, int pad_h, int pad_w, int stride_h,
                                int stride_w);
int cudnnGetConvolutionForwardWorkspaceSize(Handle, Descriptor x, Descriptor w, Descriptor, Descriptor y, int algorithm,
                                            size_t *);
int cudnnConvolutionForward(Handle, const void *alpha, Descriptor, const void *x, Descriptor, const void *w, Descriptor,
                            int algorithm, void *workspace, size_t, const void *beta, Descriptor, void *y);
int cudnnLRNCrossChannelForward(Handle, Descriptor, int mode, const void *alpha, Descriptor, const void *x,
                                const void *beta, Descriptor, void *y);
int cudnnPoolingForward(Handle, Descriptor, const void *alpha, Descriptor, const void *x, const void *beta, Descriptor,
                        void *y);

static void check(int status) {
  if (status == 0) return;
  char message[512];
  cudnnGetLastErrorString(message, sizeof message);
  fprintf(stderr, "status %d: %s\n", status, message);
  exit(1);
}

static void expect(const char *name, const float *got, const float *right, int count) {
  printf("%-12s", name);
  for (int i = 0; i < count; i++) {
    printf(" %g", got[i]);
    if (!(fabsf(got[i] - right[i]) < 1e-4f)) {
      printf(", but %g is right\n", right[i]);
      exit(1);
    }
  }
  printf("\n");
}

static Descriptor tensor(int channels, int side) {
  Descriptor descriptor;
  check(cudnnCreateTensorDescriptor(&descriptor));
  check(cudnnSetTensor4dDescriptor(descriptor, NCHW, FLOAT, 1, channels, side, side));
  return descriptor;
}

int main(void) {
  setenv("KERNITE_DEVICE", "cpu", 0); /* The arrays below are host memory. */
  Handle handle;
  check(cudnnCreate(&handle));
  const float one = 1, zero = 0;
  Descriptor image = tensor(1, 3), features = tensor(2, 2), pooled = tensor(2, 1), filter, convolution, lrn, pooling;

  /* Two 2x2 filters: one takes the top left pixel of its window, and one the bottom right. */
  const float x[9] = {3, 5, 0, 8, 4, 12, 0, 6, 3}, w[8] = {1, 0, 0, 0, 0, 0, 0, 1};
  float convolved[8], normalised[8], maxima[2];
  size_t size;
  check(cudnnCreateFilterDescriptor(&filter));
  check(cudnnSetFilter4dDescriptor(filter, FLOAT, NCHW, 2, 1, 2, 2));
  check(cudnnCreateConvolutionDescriptor(&convolution));
  check(cudnnSetConvolution2dDescriptor(convolution, 0, 0, 1, 1, 1, 1, CROSS_CORRELATION, FLOAT));
  check(cudnnGetConvolutionForwardWorkspaceSize(handle, image, filter, convolution, features, IMPLICIT_PRECOMP_GEMM,
                                                &size));
  void *workspace = malloc(size);
  check(cudnnConvolutionForward(handle, &one, image, x, filter, w, convolution, IMPLICIT_PRECOMP_GEMM, workspace, size,
                                &zero, features, convolved));
  expect("convolution", convolved, (float[]){3, 5, 8, 4, 4, 12, 6, 3}, 8);

  /* With these settings LRN scales each pixel's pair of channels to length 1. */
  check(cudnnCreateLRNDescriptor(&lrn));
  check(cudnnSetLRNDescriptor(lrn, 3, 3.0, 0.5, 1e-5));
  check(cudnnLRNCrossChannelForward(handle, lrn, CROSS_CHANNEL, &one, features, convolved, &zero, features, normalised));
  expect("lrn", normalised, (float[]){0.6f, 5 / 13.f, 0.8f, 0.8f, 0.8f, 12 / 13.f, 0.6f, 0.6f}, 8);

  check(cudnnCreatePoolingDescriptor(&pooling));
  check(cudnnSetPooling2dDescriptor(pooling, MAX, KEEP_NAN, 2, 2, 0, 0, 2, 2));
  check(cudnnPoolingForward(handle, pooling, &one, features, normalised, &zero, pooled, maxima));
  expect("pooling", maxima, (float[]){0.8f, 12 / 13.f}, 2);

  free(workspace);
  check(cudnnDestroyPoolingDescriptor(pooling));
  check(cudnnDestroyLRNDescriptor(lrn));
  check(cudnnDestroyConvolutionDescriptor(convolution));
  check(cudnnDestroyFilterDescriptor(filter));
  check(cudnnDestroyTensorDescriptor(pooled));
  check(cudnnDestroyTensorDescriptor(features));
  check(cudnnDestroyTensorDescriptor(image));
  check(cudnnDestroy(handle));
  return 0;
}
