apiVersion: ballast.dev/v1alpha1
kind: Fleet
shards: 4
clusters:
- {apps: 10, memoryMiB: 1087, name: hub9-0, server: 'https://hub9-0.example.com'}
- {apps: 7, memoryMiB: 640, name: hub9-1, server: 'https://hub9-1.example.com'}
- {apps: 3, memoryMiB: 946, name: hub9-2, server: 'https://hub9-2.example.com'}
- {apps: 79, memoryMiB: 115, name: w9-0, server: 'https://w9-0.example.com'}
- {apps: 62, memoryMiB: 93, name: w9-1, server: 'https://w9-1.example.com'}
- {apps: 68, memoryMiB: 114, name: w9-2, server: 'https://w9-2.example.com'}
- {apps: 74, memoryMiB: 100, name: w9-3, server: 'https://w9-3.example.com'}
- {apps: 50, memoryMiB: 77, name: w9-4, server: 'https://w9-4.example.com'}
- {apps: 36, memoryMiB: 75, name: w9-5, server: 'https://w9-5.example.com'}
- {apps: 69, memoryMiB: 107, name: w9-6, server: 'https://w9-6.example.com'}
- {apps: 57, memoryMiB: 93, name: w9-7, server: 'https://w9-7.example.com'}
- {apps: 73, memoryMiB: 111, name: w9-8, server: 'https://w9-8.example.com'}
- {apps: 54, memoryMiB: 106, name: w9-9, server: 'https://w9-9.example.com'}
- {apps: 70, memoryMiB: 111, name: w9-10, server: 'https://w9-10.example.com'}
- {apps: 25, memoryMiB: 56, name: w9-11, server: 'https://w9-11.example.com'}
